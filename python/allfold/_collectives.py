"""A group's collectives on arrays, and its reductions of numbers."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from allfold._group_base import Array, GroupBase, MaybeWork
from allfold._native import blocking
from allfold._stream import Stream, Work

Op: TypeAlias = (
    Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
    | tuple[Literal["premul_sum"], float]
)

Counts: TypeAlias = Sequence[int] | None
"""The elements in each rank's block. Without them, the blocks are equal."""


class Collectives(GroupBase):
    """The calls that all ranks make together."""

    __slots__ = ()

    def all_reduce(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Folds all ranks' `data` element by element, and gives every rank the result. For a
        number, it returns the result."""
        if async_op or stream is not None:
            return self._queue("all_reduce", stream, data, out, op)
        return blocking(self._native, "all_reduce", data, out, op)

    def reduce(
        self,
        data: Array,
        op: Op = "sum",
        root: int = 0,
        *,
        out: Array = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Folds all ranks' `data`, and gives the root the result. For a number, it returns the
        result there, and `None` on the other ranks."""
        if async_op or stream is not None:
            return self._queue("reduce", stream, data, out, op, root)
        return blocking(self._native, "reduce", data, out, op, root)

    def scan(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Gives each rank the fold of the `data` of the ranks up to and including its own. For a
        number, it returns that."""
        if async_op or stream is not None:
            return self._queue("scan", stream, data, out, op)
        return blocking(self._native, "scan", data, out, op)

    def exclusive_scan(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """`scan` without the rank's own `data`. Rank 0 gets the op's identity, such as zero for a
        sum."""
        if async_op or stream is not None:
            return self._queue("exclusive_scan", stream, data, out, op)
        return blocking(self._native, "exclusive_scan", data, out, op)

    def reduce_scatter(
        self,
        data: Array,
        op: Op = "sum",
        *,
        out: Array = None,
        counts: Counts = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Folds all ranks' `data`, and gives each rank its block of the result: in `out`, or else
        in that block's place."""
        if async_op or stream is not None:
            return self._queue("reduce_scatter", stream, data, out, op, None, counts, counts)
        return blocking(self._native, "reduce_scatter", data, out, op, None, counts, counts)

    def all_gather(
        self,
        data: Array,
        *,
        out: Array = None,
        counts: Counts = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Fills each block of `out` with a rank's `data`. In place, `data` is the whole, with this
        rank's block filled in."""
        if async_op or stream is not None:
            return self._queue("all_gather", stream, data, out, None, None, counts, counts)
        return blocking(self._native, "all_gather", data, out, None, None, counts, counts)

    def broadcast(
        self,
        data: Array,
        root: int = 0,
        *,
        out: Array = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Copies the root's `data` to every rank."""
        if async_op or stream is not None:
            return self._queue("broadcast", stream, data, out, None, root)
        return blocking(self._native, "broadcast", data, out, None, root)

    def gather(
        self,
        data: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Fills each block of the root's `out` with a rank's `data`. In place, the root's `data`
        is the whole. Only the root's `out` and `counts` are used."""
        if async_op or stream is not None:
            return self._queue("gather", stream, data, out, None, root, counts, counts)
        return blocking(self._native, "gather", data, out, None, root, counts, counts)

    def scatter(
        self,
        data: Array,
        root: int = 0,
        *,
        out: Array = None,
        counts: Counts = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Copies each block of the root's `data` to a rank's `out`. In place, the root's own stays
        where it is, and the others' `data` is room for theirs."""
        if async_op or stream is not None:
            return self._queue("scatter", stream, data, out, None, root, counts, counts)
        return blocking(self._native, "scatter", data, out, None, root, counts, counts)

    def all_to_all(
        self,
        data: Array,
        *,
        out: Array = None,
        counts: Counts = None,
        out_counts: Counts = None,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Copies block j of rank i's `data` to block i of rank j's output. `out_counts` splits
        the output, if not as `counts` splits the input."""
        out_counts = counts if out_counts is None else out_counts
        if async_op or stream is not None:
            return self._queue("all_to_all", stream, data, out, None, None, counts, out_counts)
        return blocking(self._native, "all_to_all", data, out, None, None, counts, out_counts)

    def barrier(self, *, async_op: bool = False, stream: Stream | None = None) -> MaybeWork:
        """Waits until every rank has called it."""
        if async_op or stream is not None:
            return self._queue("barrier", stream)
        self._native.barrier()
        return None

    def _queue(self, name: str, stream: Stream | None, *arguments: Any) -> MaybeWork:
        work = self._native.collective(name, self._on(name, True, stream), *arguments)
        return work and Work(work)
