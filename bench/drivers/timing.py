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
LINE_BYTES = 64
WARM_UP_BATCHES = 2
MIN_BATCHES = 5
MIN_BATCH_SECONDS = 2e-3
MIN_LONG_BATCHES = 3
LONG_BATCH_SECONDS = 20e-3
ROOT = 0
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
        values = np.asarray(sum(digits(seed, rank) for rank in ranks), np.float32)
        bits = values.view(np.uint32) >> 32 - 8 * self._bits.itemsize
        return np.roll(bits.astype(self._bits), -start)

    def contribution(self, seed: int) -> Bits:
        return self._pattern(seed, [self.rank], self._given.start)

    def fill(self, pattern: Bits) -> None:
        rows, rest = periods(self.input)
        rows[:] = pattern
        rest[:] = pattern[: len(rest)]

    def read_output(self) -> None:
        """Reads an element of each cache line, which brings all of the output to this core."""
        self.output[:: LINE_BYTES // self._bits.itemsize].max(initial=0)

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
class Batch:
    """The most seconds that any rank took for a batch: in the calls themselves, and in all."""

    timed: float
    elapsed: float


@dataclass(frozen=True)
class Trial:
    """One rank's side of a measurement."""

    operands: Operands
    call: Callable[[], object]
    barrier: Callable[[], object]
    slowest: Callable[[float], float]
    """Returns the greatest of the ranks' values."""

    def median_us(self, seconds: float) -> float:
        """Measures for `seconds` or longer, and checks a result before and after."""
        self._checked_call(seed=0)
        per_call = self._measure(seconds)
        self._checked_call(seed=1)
        # No figure is printed until every rank has passed its checks.
        self.barrier()
        return per_call * 1e6

    def _checked_call(self, seed: int) -> None:
        self.operands.output.fill(0)
        self._batch(self.operands.contribution(seed), calls=1)
        self.operands.check(seed)

    def _measure(self, seconds: float) -> float:
        pattern = self.operands.contribution(seed=0)
        calls = 1
        batches: list[Batch] = []
        skipped, least = 0, MIN_LONG_BATCHES
        while (
            len(counted := batches[skipped:]) < least or sum(it.elapsed for it in counted) < seconds
        ):
            batches.append(last := self._batch(pattern, calls))
            if last.elapsed < LONG_BATCH_SECONDS:
                skipped, least = WARM_UP_BATCHES, MIN_BATCHES
            if last.elapsed < MIN_BATCH_SECONDS:
                calls *= 2
                batches.clear()
        return median(it.timed for it in counted) / calls

    def _batch(self, pattern: Bits, calls: int) -> Batch:
        """Makes `calls` calls, each on fresh data."""
        call, barrier, now = self.call, self.barrier, time.perf_counter
        timed, batch_start = 0.0, now()
        for _ in range(calls):
            self.operands.fill(pattern)
            barrier()
            start = now()
            call()
            timed += now() - start
            barrier()
            self.operands.read_output()
        elapsed = now() - batch_start
        return Batch(self.slowest(timed), self.slowest(elapsed))
