"""Times an f32 all-reduce sum from Python, with the data and the timing of `allfold bench`.

Those are in values.rs and timing.rs of crates/allfold-cli/src/bench. Change them together.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

PERIOD = 1021
DIGIT_BITS = 3
WARM_UP_BATCHES = 2
MIN_BATCHES = 5
MIN_BATCH_SECONDS = 2e-3
F32 = np.finfo(np.float32)

Floats: TypeAlias = NDArray[np.float32]


def pattern(seed: int, rank: int) -> Floats:
    """One period of a rank's data: digits from 1 to 7, in units of the smallest normal value."""
    odd = np.uint32(0x9E3779B9)
    mixed = (np.arange(PERIOD, dtype=np.uint32) ^ np.uint32(seed << 28 ^ rank << 10)) * odd
    digits = ((mixed ^ mixed >> 15) * odd >> 16) % 7 + 1
    return np.asarray(digits * F32.smallest_normal, dtype=np.float32)


def periods(data: Floats) -> tuple[Floats, Floats]:
    """Views of `data`: its whole periods as rows, and the rest."""
    whole = len(data) // PERIOD * PERIOD
    return data[:whole].reshape(-1, PERIOD), data[whole:]


@dataclass(frozen=True)
class Trial:
    """One rank's side of a measurement."""

    rank: int
    ranks: int
    input: Floats
    output: Floats
    """The same array as `input` when in place."""
    call: Callable[[], object]
    slowest: Callable[[float], float]
    """Returns the greatest of the ranks' values, so it is also a barrier."""

    def median_us(self, seconds: float) -> float:
        """Measures for `seconds` or longer, and checks a result before and after."""
        self.check(seed=0)
        per_call = self.measure(seconds)
        self.check(seed=1)
        return per_call * 1e6

    def measure(self, seconds: float) -> float:
        data = pattern(0, self.rank)
        calls = 1
        times: list[float] = []
        while len(times) < WARM_UP_BATCHES + MIN_BATCHES or sum(times[WARM_UP_BATCHES:]) < seconds:
            times.append(self.batch(data, calls))
            if times[-1] < MIN_BATCH_SECONDS:
                calls *= 2
                times.clear()
        return median(times[WARM_UP_BATCHES:]) / calls

    def batch(self, data: Floats, calls: int) -> float:
        """Makes `calls` calls back to back, and returns the seconds that the slowest rank took."""
        call = self.call
        per_fill = self.calls_per_fill() or calls
        self.fill(data)
        self.slowest(0.0)
        start = time.perf_counter()
        for made in range(0, calls, per_fill):
            if made > 0:
                self.fill(data)
            for _ in range(min(per_fill, calls - made)):
                call()
        return self.slowest(time.perf_counter() - start)

    def calls_per_fill(self) -> int | None:
        """How many calls freshly filled data lasts before it could overflow, if it grows at all."""
        if self.input is not self.output or self.ranks == 1:
            return None
        doublings_per_call = (self.ranks - 1).bit_length()
        return int(F32.maxexp - F32.minexp - DIGIT_BITS) // doublings_per_call

    def fill(self, data: Floats) -> None:
        rows, rest = periods(self.input)
        rows[:] = data
        rest[:] = data[: len(rest)]

    def check(self, seed: int) -> None:
        self.output.fill(0)
        self.batch(pattern(seed, self.rank), calls=1)
        expected = np.sum([pattern(seed, rank) for rank in range(self.ranks)], axis=0)
        rows, rest = periods(self.output)
        if (rows != expected).any() or (rest != expected[: len(rest)]).any():
            raise RuntimeError(f"wrong result on rank {self.rank}")
