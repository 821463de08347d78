"""The array API."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from allfold import _errors, _exit, _memory, _native
from allfold._process import Process
from allfold._stream import Stream, Work

Array: TypeAlias = Any
"""Anything that has the buffer protocol or DLPack, in CPU or CUDA memory."""

Op: TypeAlias = (
    Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
    | tuple[Literal["premul_sum"], float]
)

Counts: TypeAlias = Sequence[int] | None
"""The elements in each rank's block. Without them, the blocks are equal."""

MaybeWork: TypeAlias = Work | Any
"""`Work` from an async call, else `None`. With `Any`, callers need not rule `None` out."""


class Group:
    """This process's place among the ranks that make calls together.

    All ranks must make the same collectives in the same order, which is checked. A collective
    works in place unless it is given `out`. With `async_op`, or a `stream`, it is queued and
    returns a `Work`; its arrays must be left alone until that has ended.
    """

    __slots__ = ("__weakref__", "_native", "_stream")

    def __init__(
        self,
        rank: int,
        size: int,
        job: str,
        *,
        name: str = "world",
        timeout: float | None = None,
        store_address: str | None = None,
    ) -> None:
        """Joins the ranks of this user that give the same `job`, and waits for them. Across hosts,
        `store_address` is the ``host:port`` where rank 0 listens for the others."""
        self._adopt(
            _native.Group(
                _errors.make,
                rank=rank,
                size=size,
                job=job,
                name=name,
                timeout=timeout,
                store_address=store_address,
            )
        )

    @classmethod
    def from_env(cls, *, name: str = "world", timeout: float | None = None) -> "Group":
        """Joins the job that a launcher describes, such as ``allfold run``, torchrun or mpirun.
        Without a launcher, this process is a group of one. With ``ALLFOLD_JOIN=1``, as `join`."""
        return cls.__new__(cls)._adopt(_native.Group(_errors.make, name=name, timeout=timeout))

    @classmethod
    def join(
        cls,
        job: str | None = None,
        *,
        name: str = "world",
        timeout: float | None = None,
        store_address: str | None = None,
    ) -> "Group":
        """Waits until the running group of this job and name takes this process in, with `grow`."""
        native = _native.Group(
            _errors.make,
            job=job,
            name=name,
            timeout=timeout,
            store_address=store_address,
            is_joining=True,
        )
        return cls.__new__(cls)._adopt(native)

    def agree(self, vote: bool) -> bool:
        """A vote with the same outcome on all ranks, even if some are lost. True means that every
        rank that goes on has voted true. After `NoQuorumError`, call it again for the same vote."""
        return self._native.agree(bool(vote))

    def shrink(self) -> "Group":
        """Forms a group of the survivors, who need a quorum. This one is of no further use."""
        return Group.__new__(Group)._adopt(self._native.shrink(_errors.make, None))

    def shrink_to(self, ranks: Iterable[int]) -> "Group":
        """Like `shrink`, but `ranks` go on, in that order and with no quorum. Only they call it.
        If the group does not form, a second call with the same ranks is refused."""
        return Group.__new__(Group)._adopt(self._native.shrink(_errors.make, list(ranks)))

    def confirm_dead(self, ranks: Iterable[int]) -> None:
        """Passes on a launcher's word that these ranks have died, which then counts towards the
        quorum. The group fails if it has not yet. If such a rank lives, or re-formed the group
        without this one before it died, two sides may go on."""
        self._native.confirm_dead(ranks)

    def process_of(self, rank: int) -> Process:
        """What a launcher knows a rank by."""
        return Process(*self._native.process_of(rank))

    def grow(self) -> "Group | None":
        """Takes in the processes that wait in `join`, and returns the larger group. This one is
        then of no further use. All ranks call it at the same point, with no calls under way."""
        larger = self._native.grow(_errors.make)
        return None if larger is None else Group.__new__(Group)._adopt(larger)

    @property
    def former_ranks(self) -> list[int | None]:
        """Each rank's number in the group that this process re-formed, or `None` for a newcomer.
        Ranks may differ on it. It is empty for a group that was formed from scratch."""
        return self._native.former_ranks

    def subgroup(self, name: str, ranks: Iterable[int]) -> "Group":
        """Forms a group of some ranks, numbered in the order given. Only they call this."""
        return Group.__new__(Group)._adopt(self._native.subgroup(_errors.make, name, ranks))

    def _adopt(self, native: _native.Group) -> "Group":
        self._native = native
        self._stream = Stream._of(native.stream)
        _exit.close_at_exit(self)
        return self

    @property
    def rank(self) -> int:
        """This process's rank, from zero."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._native.size

    @property
    def name(self) -> str:
        """What errors call this group."""
        return self._native.name

    @property
    def stream(self) -> Stream:
        """Where async calls go unless they name another."""
        return self._stream

    def alloc(self, shape: int | Iterable[int], dtype: Any = "float32") -> Array:
        """A zeroed NumPy array in shared memory, which peers use in place. Without NumPy, it is
        a memoryview. Only this rank takes part. Each is a mapping in every rank, so make few."""
        return _memory.array(self._native, shape, dtype)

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

    def send(
        self,
        data: Array,
        to: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Sends `data` to a rank. Messages with the same ranks and `tag` keep their order."""
        if (async_op or stream is not None) and (on := self._on("send", async_op, stream)):
            return Work(self._native.transfer(on, True, data, to, tag))
        self._native.transfer(None, True, data, to, tag)
        return None

    def recv(
        self,
        data: Array,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> Any:
        """Receives a message of exactly this type and length, from `source` or from any rank.
        Returns the sender, or if async a `Work` whose `source` will name it."""
        if (async_op or stream is not None) and (on := self._on("recv", async_op, stream)):
            return Work(self._native.transfer(on, False, data, source, tag))
        return self._native.transfer(None, False, data, source, tag)

    def _collective(
        self, name: str, async_op: bool, stream: Stream | None, *arguments: Any
    ) -> MaybeWork:
        work = self._native.collective(name, self._on(name, async_op, stream), *arguments)
        return work and Work(work)

    def _on(self, call: str, async_op: bool, stream: Stream | None) -> _native.Stream | None:
        if stream is None:
            return self._stream._native if async_op else None
        if isinstance(stream, Stream):
            return stream._native
        cause = f"the stream must be an allfold.Stream, not {type(stream).__name__}"
        if call in ("send", "recv"):
            raise _errors.InvalidError(f'{call} on group "{self.name}" was refused: {cause}')
        self._native.refuse(call, TypeError(cause))

    def set_timeout(self, seconds: float) -> None:
        """Sets how long this rank lets a call wait, from now on and for calls under way."""
        self._native.set_timeout(seconds)

    def abort(self, reason: str) -> None:
        """Fails the group on every rank, calls under way included. They are told the `reason`."""
        self._native.abort(reason)

    def shutdown(self) -> None:
        """Lets queued calls end, leaves the group, and raises its verdict if it has one.

        While an exception is being handled, as in ``finally``, it waits half a second at most, and
        raises nothing."""
        if not _exit.is_failing():
            self._native.shutdown()
            return
        try:
            with contextlib.suppress(_errors.Error):
                self._stream.synchronize(_exit.FAILING_SECONDS)
        finally:
            self._native.leave(is_crash=True)

    def _close_at_exit(self, is_crash: bool) -> None:
        if is_crash:
            self._native.leave(is_crash=True)
            return
        # Only `shutdown` reports a verdict, which the program has usually seen by now.
        with contextlib.suppress(_errors.VerdictError):
            self.shutdown()

    def __repr__(self) -> str:
        return f"<allfold.Group {self.name!r}, rank {self.rank} of {self.size}>"
