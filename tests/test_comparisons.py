"""The harness in bench/, on contenders whose times are given, and the pages that it writes."""

import sys
from dataclasses import dataclass

import pytest

import jobs
import pages
import report
import results
import rounds
import selection
from case import Case
from scenario import Comparison, Contender, Scenario
from targets import mean_ratio, worst_ratio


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


def test_losses_verdicts_and_failures_come_from_the_saved_times(tmp_path):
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
        "|  | Worst size | 0.50× | ≥ 1× | **NOT met**, with failures |",
        "|  | Worst size from 2 KiB | – | ≥ 1× | not measured |",
    ]
    assert "- Fragile at 8 B: failed" in report.section(*runs[0])


def test_results_of_another_format_are_refused(tmp_path):
    (tmp_path / "s.json").write_text('{"version": 2}')
    with pytest.raises(jobs.Failure, match="format version 2"):
        results.load(tmp_path / "s.json")


def test_heats_pick_the_fastest_setting_that_works_at_each_size(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "PICKS", tmp_path / "picks.json")
    selection.picks.cache_clear()
    times = [{8: 3, 16: 1}, {}, {8: 2, 16: 5}, {8: 4, 16: 4}]
    peer = selection.BestOf([Given("Peer", it) for it in times])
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
            jobs.ask(command, 1, trouble, patience_s=0.1 if trouble == "hang" else 60)
        assert jobs.ask(command, 1, "count") == {"count": 1}
    finally:
        jobs.end_all()
