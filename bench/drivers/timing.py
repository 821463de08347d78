"""Times and checks a call in a Python rank, with the shapes, data and method of `allfold bench`.

The originals are in case.rs, values.rs, timing.rs and check.rs of crates/allfold-cli/src/bench.
Change them together. Arrays hold the elements' bits, since NumPy has no bf16.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from harness.case import REDUCTIONS, Case

PERIOD = 1021
DIGIT_BITS = 3
WARM_UP_BATCHES = 2
MIN_BATCHES = 5
MIN_BATCH_SECONDS = 2e-3
MIN_LONG_BATCHES = 3
LONG_BATCH_SECONDS = 20e-3
ROOT = 0
F32 = np.finfo(np.float32)
HAS_BLOCKS = ("reduce-scatter", "all-gather", "gather", "scatter", "all-to-all")

Bits: TypeAlias = NDArray[Any]


def serve(folder: Path, rank: int, measure: Callable[[Case, float], object]) -> None:
    """Answers the requests of `contenders.python_ranks.ask_python`."""
    with (folder / str(rank)).open() as requests:
        for request in map(json.loads, requests):
            us = measure(Case(**request["case"]), request["seconds"])
            if rank == 0:
                print(json.dumps({"us": us}), flush=True)


def digits(seed: int, rank: int) -> Bits:
    """One period of a rank's data, from 1 to 7."""
    odd = np.uint32(0x9E3779B9)
    mixed = (np.arange(PERIOD, dtype=np.uint32) ^ np.uint32(seed << 28 ^ rank << 10)) * odd
    return np.asarray(((mixed ^ mixed >> 15) * odd >> 16) % 7 + 1)


def periods(data: Bits) -> tuple[Bits, Bits]:
    """Views of `data`: its whole periods as rows, and the rest."""
    whole = len(data) // PERIOD * PERIOD
    return data[:whole].reshape(-1, PERIOD), data[whole:]


class Operands:
    """One rank's buffers for a case. In place, they overlap."""

    def __init__(self, case: Case, rank: int, allocate: Callable[[int], Bits]) -> None:
        """`allocate` returns that many bytes."""
        self.case, self.rank = case, rank
        self._bits = np.dtype(np.uint32 if case.dtype == "f32" else np.uint16)
        kind, width = case.collective, self._bits.itemsize
        blocks = case.ranks if kind in HAS_BLOCKS else 1
        self._block = max(case.size // width // blocks, int(case.size > 0))
        whole, own = slice(0, self._block * blocks), self._block_of(rank)
        gives_own = kind in ("all-gather", "gather") or (kind == "scatter" and rank != ROOT)
        gets_own = kind in ("reduce-scatter", "scatter") or (kind == "gather" and rank != ROOT)
        self._given, self._got = own if gives_own else whole, own if gets_own else whole

        def array(part: slice) -> Bits:
            return allocate((part.stop - part.start) * width).view(self._bits)

        if case.in_place:
            data = array(whole)
            self.input, self.output = data[self._given], data[self._got]
        else:
            self.input, self.output = array(self._given), array(self._got)

    def _block_of(self, rank: int) -> slice:
        return slice(rank * self._block, (rank + 1) * self._block)

    def _pattern(self, seed: int, ranks: list[int], start: int) -> Bits:
        """One period, from index `start` on, of the sum of those ranks' data."""
        unit = F32.smallest_normal if self.case.collective in REDUCTIONS else 1
        values = np.asarray(sum(digits(seed, rank) for rank in ranks) * unit, np.float32)
        bits = values.view(np.uint32) >> 32 - 8 * self._bits.itemsize
        return np.roll(bits.astype(self._bits), -start)

    def contribution(self, seed: int) -> Bits:
        return self._pattern(seed, [self.rank], self._given.start)

    def fill(self, pattern: Bits) -> None:
        rows, rest = periods(self.input)
        rows[:] = pattern
        rest[:] = pattern[: len(rest)]

    def calls_per_fill(self) -> int | None:
        """How many calls freshly filled data lasts before it could overflow, if it grows fast."""
        if self.case.collective != "all-reduce" or not self.case.in_place or self.case.ranks == 1:
            return None
        doublings_per_call = (self.case.ranks - 1).bit_length()
        return int(F32.maxexp - F32.minexp - DIGIT_BITS) // doublings_per_call

    def check(self, seed: int) -> None:
        """After one call on the contributions for `seed`."""
        kind, everyone = self.case.collective, list(range(self.case.ranks))
        if kind in ("reduce", "gather") and self.rank != ROOT:
            return
        if kind in ("all-gather", "gather", "all-to-all"):
            for rank in everyone:
                start = self._block_of(self.rank if kind == "all-to-all" else rank).start
                self._compare(self._block_of(rank), self._pattern(seed, [rank], start))
            return
        sender = everyone[self.rank - 1] if kind == "send-recv" else ROOT
        sources = everyone if kind in REDUCTIONS else [sender]
        self._compare(slice(None), self._pattern(seed, sources, self._got.start))

    def _compare(self, part: slice, expected: Bits) -> None:
        rows, rest = periods(self.output[part])
        if (rows != expected).any() or (rest != expected[: len(rest)]).any():
            raise RuntimeError(f"wrong result on rank {self.rank}")


@dataclass(frozen=True)
class Trial:
    """One rank's side of a measurement."""

    operands: Operands
    call: Callable[[], object]
    slowest: Callable[[float], float]
    """Returns the greatest of the ranks' values, so it is also a barrier."""

    def median_us(self, seconds: float) -> float:
        """Measures for `seconds` or longer, and checks a result before and after."""
        self._checked_call(seed=0)
        per_call = self._measure(seconds)
        self._checked_call(seed=1)
        # No figure is printed until every rank has passed its checks.
        self.slowest(0.0)
        return per_call * 1e6

    def _checked_call(self, seed: int) -> None:
        self.operands.output.fill(0)
        self._batch(self.operands.contribution(seed), calls=1)
        self.operands.check(seed)

    def _measure(self, seconds: float) -> float:
        pattern = self.operands.contribution(seed=0)
        calls = 1
        times: list[float] = []
        skipped, least = 0, MIN_LONG_BATCHES
        while len(times) < skipped + least or sum(times[skipped:]) < seconds:
            times.append(self._batch(pattern, calls))
            if times[-1] < LONG_BATCH_SECONDS:
                skipped, least = WARM_UP_BATCHES, MIN_BATCHES
            if times[-1] < MIN_BATCH_SECONDS:
                calls *= 2
                times.clear()
        return median(times[skipped:]) / calls

    def _batch(self, pattern: Bits, calls: int) -> float:
        """Makes `calls` calls back to back, and returns the seconds that the slowest rank took."""
        call, fill = self.call, self.operands.fill
        per_fill = self.operands.calls_per_fill() or calls
        fill(pattern)
        self.slowest(0.0)
        start = time.perf_counter()
        for made in range(0, calls, per_fill):
            if made > 0:
                fill(pattern)
            for _ in range(min(per_fill, calls - made)):
                call()
        return self.slowest(time.perf_counter() - start)
