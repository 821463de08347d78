"""The harness in bench/, on contenders whose times are given, and the pages that it writes."""

import ast
import graphlib
import sys
from dataclasses import dataclass

import pytest

from contenders import tuning
from harness import jobs, report, results, rounds
from harness.case import Case
from harness.scenario import Comparison, Contender, Scenario
from harness.targets import mean_ratio, worst_ratio
from publishing import pages


@dataclass(frozen=True)
class Given(Contender):
    name: str
    us_by_size: dict

    def prepare(self):
        return {self.name: "1"}

    def measure(self, case, seconds):
        if case.size not in self.us_by_size:
            raise jobs.Failure("it crashed")
        return {self.name: self.us_by_size[case.size]}


def test_the_pages_are_what_the_results_give():
    runs = pages.published_runs()
    assert runs
    for path, text in pages.pages(runs).items():
        assert path.read_text(encoding="utf-8") == text, "run `make performance`"


def test_imports_run_one_way():
    """A folder imports only those before it in this list, and files form no circle."""
    folders = ["harness", "contenders", "scenarios", "publishing", "drivers"]
    bench = jobs.ROOT / "bench"
    files = {f"{it.parent.name}.{it.stem}": it for it in bench.glob("*/*.py")}
    imports = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imports[module] |= {it.name for it in node.names}
            elif isinstance(node, ast.ImportFrom):
                imports[module] |= {node.module, *(f"{node.module}.{it.name}" for it in node.names)}
        imports[module] &= files.keys()
        allowed = folders[: folders.index(file.parent.name) + 1]
        assert all(files[it].parent.name in allowed for it in imports[module]), module
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()


def test_losses_targets_and_failures_come_from_the_saved_times(tmp_path):
    contenders = [
        Given("allfold", {8: 2, 1024: 1}),
        Given("Steady", {8: 1, 1024: 16}),
        Given("Fragile", {1024: 8}),
    ]
    targets = [mean_ratio(1.9), worst_ratio(1), worst_ratio(1, least=2048)]
    scenario = Scenario("s", "S", [Comparison("c", Case(), [8, 1024], contenders, targets)])
    rounds.measure(scenario).save(tmp_path / "s.json")
    runs = [(scenario, results.load(tmp_path / "s.json"))]

    assert "1 of the 2 points" in report.losses(runs)
    assert "| c | 8 B 0.50× Steady | 3 |" in report.losses(runs)
    assert report.targets(runs).splitlines()[2:] == [
        "| c | Mean speed-up | 2.00× | ≥ 1.9× | met, with failures |",
        "|  | Lowest speed-up | 0.50× | ≥ 1× | **NOT met**, with failures |",
        "|  | Lowest speed-up from 2 KiB | – | ≥ 1× | not measured |",
    ]
    assert "speed-up" not in report.derived_figures(runs)
    assert "- Fragile at 8 B: failed" in report.section(*runs[0])


def test_results_of_another_format_are_refused(tmp_path):
    (tmp_path / "s.json").write_text('{"version": 2}')
    with pytest.raises(jobs.Failure, match="format version 2"):
        results.load(tmp_path / "s.json")


def test_tuning_chooses_the_fastest_setting_that_works_at_each_size(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "CACHE_FILE", tmp_path / "tuning.json")
    tuning.cached_choices.cache_clear()
    times = [{8: 3, 16: 1}, {}, {8: 2, 16: 5}, {8: 4, 16: 4}]
    peer = tuning.BestOf([Given("Peer", it) for it in times])
    assert [peer.measure(Case(size=size), 0)["Peer"] for size in (8, 16)] == [2, 1]


COUNTER = """
import sys
for count, line in enumerate(open(sys.argv[1] + "/0"), 1):
    if line == "crash\\n":
        sys.exit("its last words")
    if line != "hang\\n":
        print('{"count": %d}' % count, flush=True)
"""


@pytest.mark.parametrize("trouble, message", [("crash", "its last words"), ("hang", "no answer")])
def test_a_job_stays_alive_until_it_fails_and_is_then_started_anew(trouble, message):
    command = [sys.executable, "-c", COUNTER, jobs.FOLDER]
    try:
        assert [jobs.ask(command, 1, "count")["count"] for _ in range(2)] == [1, 2]
        with pytest.raises(jobs.Failure, match=rf"(?m)^{message}"):
            jobs.ask(command, 1, trouble, timeout_s=0.1 if trouble == "hang" else 60)
        assert jobs.ask(command, 1, "count") == {"count": 1}
    finally:
        jobs.end_all()
