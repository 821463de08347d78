"""A peer with many settings, at its best for each size.

If all settings ran in the counted rounds, the best median would also be the luckiest. So heats that
do not count pick one, and only that one runs against allfold.
"""

import random
from collections.abc import Sequence
from statistics import median

from contenders import Contender

HEATS = 2


class BestOf:
    def __init__(self, candidates: Sequence[Contender]) -> None:
        self._candidates = candidates
        self.name = candidates[0].name
        self.settings = f"the best of {len(candidates)} settings"
        self.picks: dict[int, Contender] = {}
        """By size."""

    def prepare(self) -> str:
        return self._candidates[0].prepare()

    def measure(self, ranks: int, size: int, seconds: float) -> float:
        if size not in self.picks:
            self.picks[size] = self._pick(ranks, size, seconds)
        return self.picks[size].measure(ranks, size, seconds)

    def _pick(self, ranks: int, size: int, seconds: float) -> Contender:
        """The faster half goes on after each set of heats, so the close ones get the most."""
        field, shuffler = list(self._candidates), random.Random(size)
        times: dict[Contender, list[float]] = {candidate: [] for candidate in field}
        while len(field) > 1:
            for _ in range(HEATS):
                for candidate in shuffler.sample(field, len(field)):
                    times[candidate].append(candidate.measure(ranks, size, seconds))
            field = sorted(field, key=lambda it: median(times[it]))[: len(field) // 2]
        return field[0]
