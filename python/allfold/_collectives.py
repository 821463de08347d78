"""A group's collectives on arrays."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from allfold._group_base import Array, GroupBase, MaybeWork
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
        """Folds all ranks' `data` element by element, and gives every rank the result."""
        if (
            not async_op
            and stream is None
            and self._native.try_blocking("all_reduce", data, out, op)
        ):
            return None
        return self._collective("all_reduce", async_op, stream, data, out, op)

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
        """Folds all ranks' `data`, and gives the root the result."""
        return self._collective("reduce", async_op, stream, data, out, op, root)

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
        is_plain = not async_op and stream is None and counts is None
        if is_plain and self._native.try_blocking("reduce_scatter", data, out, op):
            return None
        return self._collective(
            "reduce_scatter", async_op, stream, data, out, op, None, counts, counts
        )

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
        is_plain = not async_op and stream is None and counts is None
        if is_plain and self._native.try_blocking("all_gather", data, out, None):
            return None
        return self._collective(
            "all_gather", async_op, stream, data, out, None, None, counts, counts
        )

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
        if (
            not async_op
            and stream is None
            and self._native.try_blocking("broadcast", data, out, root)
        ):
            return None
        return self._collective("broadcast", async_op, stream, data, out, None, root)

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
        return self._collective("gather", async_op, stream, data, out, None, root, counts, counts)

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
        return self._collective("scatter", async_op, stream, data, out, None, root, counts, counts)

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
        is_plain = not async_op and stream is None and out_counts is None
        if is_plain and self._native.try_blocking("all_to_all", data, out, None):
            return None
        return self._collective(
            "all_to_all", async_op, stream, data, out, None, None, counts, out_counts
        )

    def barrier(self, *, async_op: bool = False, stream: Stream | None = None) -> MaybeWork:
        """Waits until every rank has called it."""
        if not async_op and stream is None:
            self._native.barrier()
            return None
        return self._collective("barrier", async_op, stream)

    def _collective(
        self, name: str, async_op: bool, stream: Stream | None, *arguments: Any
    ) -> MaybeWork:
        work = self._native.collective(name, self._on(name, async_op, stream), *arguments)
        return work and Work(work)
