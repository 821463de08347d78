"""Measures a scenario, round by round. If a contender fails, only its own figures are lost."""

import os
import platform
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness import jobs
from harness.case import size_name
from harness.jobs import ROOT, Failure, run
from harness.results import Figures, Results
from harness.scenario import Comparison, Contender, Scenario
from harness.topology import close_networks

MAX_FAILURES = 3
"""After this many in a scenario, a contender is left out, since each may cost a time-out."""


def measure(scenario: Scenario) -> Results:
    commit = run(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"]).strip()
    results = Results(time.strftime("%Y-%m-%d"), commit, describe_machine(), scenario.rounds)
    try:
        Rounds(scenario, results).run()
    finally:
        show_progress("")
        jobs.end_all()
        close_networks()
    return results


class Rounds:
    def __init__(self, scenario: Scenario, results: Results) -> None:
        self._scenario, self._results = scenario, results
        self._failed: set[tuple[str, int, str]] = set()
        self._failures: Counter[str] = Counter()
        self._shuffler = random.Random(0)

    def run(self) -> None:
        for comparison in self._scenario.comparisons:
            self._results.comparisons[comparison.title] = Figures(list(comparison.sizes))
            for contender in comparison.contenders:
                self._prepare(comparison, contender)
        for number in range(self._scenario.rounds):
            for comparison in self._scenario.comparisons:
                self._run_round(comparison, number)
        for comparison in self._scenario.comparisons:
            self._drop_incomplete(comparison)

    def _prepare(self, comparison: Comparison, contender: Contender) -> None:
        """Installs the contender, and tunes its settings."""
        with self._attempt(comparison, contender, comparison.sizes, "installing"):
            self._results.versions |= contender.prepare()
        settings = dict.fromkeys(comparison.sizes, "")
        for size in comparison.sizes:
            if self._may_run(comparison, size, contender):
                with self._attempt(comparison, contender, [size], "tuning"):
                    settings[size] = contender.settings(replace(comparison.case, size=size))
        if any(settings.values()):
            figures = self._results.comparisons[comparison.title]
            figures.settings[contender.name] = list(settings.values())

    def _run_round(self, comparison: Comparison, number: int) -> None:
        """A machine's speed drifts, so the contenders at one size run next to each other."""
        series = self._results.comparisons[comparison.title].series
        for index, size in enumerate(comparison.sizes):
            if number >= self._scenario.rounds_at(size):
                continue
            case, contenders = replace(comparison.case, size=size), comparison.contenders
            for contender in self._shuffler.sample(contenders, len(contenders)):
                if not self._may_run(comparison, size, contender):
                    continue
                with self._attempt(comparison, contender, [size], f"round {number + 1}"):
                    for label, figure in contender.measure(case, self._scenario.seconds).items():
                        by_size = series.setdefault(label, [[] for _ in comparison.sizes])
                        by_size[index].append(float(f"{figure:.4g}"))

    def _drop_incomplete(self, comparison: Comparison) -> None:
        """Orders the labels as their contenders are, and drops sizes that lack a round."""
        figures = self._results.comparisons[comparison.title]
        names = [it.name for it in comparison.contenders if it.name in figures.series]
        due = [self._scenario.rounds_at(size) for size in comparison.sizes]
        figures.series = {
            label: [
                it if len(it) == count else []
                for it, count in zip(figures.series[label], due, strict=True)
            ]
            for label in [*names, *figures.series]
        }

    def _may_run(self, comparison: Comparison, size: int, contender: Contender) -> bool:
        if (comparison.title, size, contender.name) in self._failed:
            return False
        if self._failures[contender.name] < MAX_FAILURES:
            return True
        failures = self._results.comparisons[comparison.title].failures
        if (note := f"{contender.name}: left out after {MAX_FAILURES} failures") not in failures:
            failures.append(note)
        return False

    @contextmanager
    def _attempt(
        self, comparison: Comparison, contender: Contender, sizes: Sequence[int], stage: str
    ) -> Iterator[None]:
        who = f"{contender.name} at {', '.join(map(size_name, sizes))}"
        show_progress(f"{stage}: {comparison.title}: {who}")
        try:
            yield
        except (Failure, OSError) as failure:
            show_progress("")
            print(f"{comparison.title}: {who} failed: {failure}", file=sys.stderr)
            self._failed |= {(comparison.title, size, contender.name) for size in sizes}
            self._failures[contender.name] += 1
            self._results.comparisons[comparison.title].failures.append(f"{who}: failed")


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    caches = [
        f"L{(it / 'level').read_text().strip()} {(it / 'size').read_text().strip()[:-1]} KiB"
        for it in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index[2-9]"))
    ]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    facts = [model[1] if model else platform.machine(), f"{len(os.sched_getaffinity(0))} CPUs"]
    kernel = ".".join(platform.release().split(".")[:2])
    return ", ".join([*facts, *caches, f"{memory:.0f} GiB of memory", f"Linux {kernel}"])
