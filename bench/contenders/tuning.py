"""Chooses a peer's fastest settings for each case.

If every setting ran in the reported rounds, the best median would also be the luckiest. So separate
tuning runs choose one setting, and only that one is compared with allfold. The choices are kept in
`CACHE_FILE`. Delete it to tune again.
"""

import hashlib
import json
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import geometric_mean

from contenders.variant import Variant
from harness.case import MIB, Case
from harness.jobs import PEERS, Failure
from harness.scenario import Contender

CACHE_FILE = PEERS / "tuning.json"
MAX_TUNING_SIZE = 25 * MIB


@cache
def cached_choices() -> dict[str, int]:
    return dict(json.loads(CACHE_FILE.read_text())) if CACHE_FILE.exists() else {}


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
        case = replace(case, size=min(case.size, MAX_TUNING_SIZE), dtype="f32")
        key = hashlib.sha256(repr((self, case)).encode()).hexdigest()[:16]
        if key not in cached_choices():
            cached_choices()[key] = self._tune(case)
            CACHE_FILE.write_text(json.dumps(cached_choices()))
        return self.candidates[cached_choices()[key]]

    def _tune(self, case: Case) -> int:
        """Returns the fastest candidate's index. Each pass drops the slower half of them."""
        times: dict[int, list[float]] = {index: [] for index in range(len(self.candidates))}
        remaining, shuffler = list(times), random.Random(case.size)
        for candidate in self.candidates:
            # Tune nested candidates first, so that the runs below are close together in time.
            candidate.settings(case)
        while len(remaining) > 1:
            keep = (len(remaining) + 1) // 2
            for index in shuffler.sample(remaining, len(remaining)):
                candidate = self.candidates[index]
                try:
                    times[index].append(candidate.measure(case, seconds=0)[self.name])
                except Failure as failure:
                    remaining.remove(index)
                    if not remaining:
                        raise
                    print(
                        f"{self.name} drops {candidate.settings(case)}: {failure}", file=sys.stderr
                    )
            remaining = sorted(remaining, key=lambda index: geometric_mean(times[index]))[:keep]
        return remaining[0]


def best_placement(peer: Contender) -> Contender:
    """For an in-place case: the peer runs in place or out of place, whichever is faster."""
    return BestOf([peer, Variant(peer, {"in_place": False})])
