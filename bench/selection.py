"""A peer with many settings, at its best for each case.

If all settings ran in the counted rounds, the best median would also be the luckiest. So heats that
do not count pick one, and only that one runs against allfold. Delete `PICKS` to pick anew.
"""

import hashlib
import json
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import geometric_mean

from case import MIB, Case
from contenders import Variant
from jobs import PEERS, Failure
from scenario import Contender

PICKS = PEERS / "picks.json"
LARGEST_HEAT = 25 * MIB


@cache
def picks() -> dict[str, int]:
    return dict(json.loads(PICKS.read_text())) if PICKS.exists() else {}


@dataclass(frozen=True)
class BestOf(Contender):
    candidates: Sequence[Contender]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.candidates[0].name

    def prepare(self) -> Mapping[str, str]:
        return self.candidates[0].prepare()

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        return self._best(case).measure(case, seconds)

    def settings(self, case: Case) -> str:
        return self._best(case).settings(case)

    def _best(self, case: Case) -> Contender:
        case = replace(case, size=min(case.size, LARGEST_HEAT), dtype="f32")
        key = hashlib.sha256(repr((self, case)).encode()).hexdigest()[:16]
        if key not in picks():
            picks()[key] = self._run_heats(case)
            PICKS.write_text(json.dumps(picks()))
        return self.candidates[picks()[key]]

    def _run_heats(self, case: Case) -> int:
        """The faster half goes on after each heat, so the close ones get the most."""
        times: dict[int, list[float]] = {index: [] for index in range(len(self.candidates))}
        field, shuffler = list(times), random.Random(case.size)
        for candidate in self.candidates:
            # A candidate's own heats would part it from the others in time.
            candidate.settings(case)
        while len(field) > 1:
            going_on = (len(field) + 1) // 2
            for index in shuffler.sample(field, len(field)):
                candidate = self.candidates[index]
                try:
                    times[index].append(candidate.measure(case, seconds=0)[self.name])
                except Failure as failure:
                    field.remove(index)
                    if not field:
                        raise
                    print(
                        f"{self.name} drops {candidate.settings(case)}: {failure}", file=sys.stderr
                    )
            field = sorted(field, key=lambda index: geometric_mean(times[index]))[:going_on]
        return field[0]


def in_either_place(peer: Contender) -> Contender:
    """For an in-place case."""
    return BestOf([peer, Variant(peer, {"in_place": False})])
