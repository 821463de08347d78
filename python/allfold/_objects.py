"""A group's collectives on any objects that can be pickled.

Each call takes up to three collectives, its *steps*:

1. Every rank learns the *head* of every object: its sizes, and its stream if that is short.
2. The streams move, unless all of them were short.
3. The buffers move, if there are any.

So all ranks know which steps will follow, and whether a rank has failed to pickle its object.
"""

import struct
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from allfold import _errors, _native, _pickling
from allfold._group_base import GroupBase
from allfold._native import move_bytes
from allfold._pickling import Bytes, Pickled

_MOST_FAILURE_CHARS = 1000


class Objects(GroupBase):
    """The collectives on objects. They block, and they unpickle what other ranks send, which lets
    those ranks run any code in this process.

    If a rank cannot pickle its object, all ranks raise `InvalidError`, and the group goes on. An
    object of more than `max_bytes` is refused before any memory is taken for it.
    """

    __slots__ = ()

    def broadcast_object(
        self, obj: Any = None, root: int = 0, *, max_bytes: int | None = None
    ) -> Any:
        """Returns a copy of the root's `obj`, or on the root `obj` itself."""
        call = _Call(self._native, _BROADCAST, root, max_bytes)
        if self._native.rank != root:
            return call.run([], 0, range(1))[0]
        call.run([obj], 1, range(0))
        return obj

    def all_gather_object(self, obj: Any, *, max_bytes: int | None = None) -> list[Any]:
        """Returns a copy of each rank's `obj`, in rank order."""
        return _Call(self._native, _ALL_GATHER, 0, max_bytes).run([obj], 1, range(self.size))

    def gather_object(
        self, obj: Any, root: int = 0, *, max_bytes: int | None = None
    ) -> list[Any] | Any:
        """Returns a copy of each rank's `obj` on the root, and `None` on the other ranks."""
        wanted = range(self.size if self.rank == root else 0)
        return _Call(self._native, _GATHER, root, max_bytes).run([obj], 1, wanted) or None

    def scatter_object(
        self, objects: Iterable[Any] | None = None, root: int = 0, *, max_bytes: int | None = None
    ) -> Any:
        """Returns a copy of this rank's item among the root's `objects`."""
        call, own = _Call(self._native, _SCATTER, root, max_bytes), range(self.rank, self.rank + 1)
        given = (objects, self.size) if self.rank == root else ([], 0)
        return call.run(*given, own)[0]


class _Kind(NamedTuple):
    name: str
    collective: str
    """What moves the streams and the buffers."""
    are_from_root: bool
    """Whether the root gives all objects, and not each rank its own."""
    head: struct.Struct
    """See `_Call._share_heads`."""


# A rank gets one head from a broadcast, but otherwise one for each rank.
_LONG_HEAD, _SHORT_HEAD = struct.Struct("<?QQ239s"), struct.Struct("<?QQ47s")

_BROADCAST = _Kind("broadcast_object", "broadcast", True, _LONG_HEAD)
_ALL_GATHER = _Kind("all_gather_object", "all_gather", False, _SHORT_HEAD)
_GATHER = _Kind("gather_object", "gather", False, _SHORT_HEAD)
_SCATTER = _Kind("scatter_object", "scatter", True, _SHORT_HEAD)


class _Call:
    """One rank's part in one call."""

    __slots__ = ("_group", "_kind", "_max_bytes", "_root")

    def __init__(self, group: _native.Group, kind: _Kind, root: int, max_bytes: int | None) -> None:
        self._group, self._kind, self._root, self._max_bytes = group, kind, root, max_bytes
        if max_bytes is not None and not (isinstance(max_bytes, int) and max_bytes >= 0):
            cause = f"max_bytes must be an integer from zero, not {max_bytes!r}"
            group.refuse(kind.name, ValueError(cause))

    def run(self, objects: Iterable[Any] | None, count: int, wanted: range) -> list[Any]:
        """Gives `count` objects, and returns the `wanted` ones among those of all ranks."""
        given, failure = _pickle(objects, count)
        try:
            streams, buffers = self._exchange(given, failure, wanted)
        except _errors.Error:
            raise
        except BaseException:
            # Between two steps. The other ranks would wait for the next.
            self._group.abort("it was interrupted in a blocking call")
            raise
        return list(map(_pickling.loads, streams, buffers))

    def _exchange(
        self, given: list[Pickled], failure: Exception | None, wanted: range
    ) -> tuple[Sequence[Bytes], Sequence[Sequence[Bytes]]]:
        """Returns the stream and the buffers of each wanted object."""
        heads = self._share_heads(given, failure is not None)
        have_failed, stream_bytes, buffer_bytes, starts = zip(*heads, strict=True)
        if any(have_failed):
            raise self._share_failure(have_failed, stream_bytes, given) from failure
        are_short, has_buffers = max(stream_bytes) <= len(starts[0]), any(buffer_bytes)
        streams: list[Bytes]
        try:
            if self._max_bytes is not None:
                largest = max(map(sum, zip(stream_bytes, buffer_bytes, strict=True)))
                _pickling.check_size(largest, self._max_bytes)
            if has_buffers or not are_short:
                _pickling.check_size(sum(stream_bytes[it] + buffer_bytes[it] for it in wanted))
            if are_short:
                streams = [starts[it][: stream_bytes[it]] for it in wanted]
            else:
                streams = [_pickling.allocate(stream_bytes[it]) for it in wanted]
        except (_errors.InvalidError, MemoryError) as cause:
            if are_short and not has_buffers:
                raise self._error(f"was refused: {cause}") from None
            self._group.refuse(self._kind.name, cause)
        if not are_short:
            self._move(1, [it.stream for it in given], streams, stream_bytes)
        if not has_buffers:
            return streams, [()] * len(streams)
        try:
            rooms = [_pickling.room_for_buffers(it, self._max_bytes) for it in streams]
        except (_errors.InvalidError, MemoryError) as cause:
            self._group.refuse(self._kind.name, cause)
        inputs = [buffer for it in given for buffer in it.buffers]
        self._move(2, inputs, [buffer for room in rooms for buffer in room], buffer_bytes)
        return streams, rooms

    def _share_heads(self, given: list[Pickled], has_failed: bool) -> Iterable[tuple[Any, ...]]:
        """For each object: whether pickling failed, the bytes of its stream and of its buffers, and
        the start of its stream."""
        group, (name, collective, are_from_root, head) = self._group, self._kind
        own = b"".join(
            [head.pack(has_failed, len(it), sum(map(len, buffers)), it) for it, buffers in given]
        )
        count = 1 if collective == "broadcast" else group.size
        if are_from_root:
            heads = own or bytearray(count * head.size)
            move_bytes(group, name, 0, "broadcast", [heads], (), self._root, None)
        else:
            heads = bytearray(count * head.size)
            move_bytes(group, name, 0, "all_gather", [own], [heads], self._root, None)
        return head.iter_unpack(heads)

    def _share_failure(
        self, have_failed: Sequence[bool], stream_bytes: Sequence[int], given: list[Pickled]
    ) -> _errors.Error:
        """The first rank that has failed tells the others why."""
        failed = [index for index, has_failed in enumerate(have_failed) if has_failed]
        ranks = [self._root] if self._kind.are_from_root else failed
        length = min(stream_bytes[failed[0]], 4 * _MOST_FAILURE_CHARS)
        text = given[0].stream if self._group.rank == ranks[0] else bytearray(length)
        move_bytes(self._group, self._kind.name, 1, "broadcast", [text], (), ranks[0], None)
        cause = text.decode(errors="replace")
        error = self._error(f"failed: rank {ranks[0]} could not pickle its data: {cause}")
        error.ranks = ranks
        return error

    def _move(
        self, step: int, inputs: Sequence[Bytes], outputs: Sequence[Bytes], counts: Sequence[int]
    ) -> None:
        name, collective, *_ = self._kind
        move_bytes(self._group, name, step, collective, inputs, outputs, self._root, counts)

    def _error(self, what: str) -> _errors.Error:
        return _errors.InvalidError(f'{self._kind.name} on group "{self._group.name}" {what}')


def _pickle(objects: Any, count: int) -> tuple[list[Pickled], Exception | None]:
    """After a failure, each stream is the text of the exception."""
    try:
        given = list(map(_pickling.dumps, objects))
        if len(given) != count:
            raise ValueError(f"expected an object for each of {count} ranks, not {len(given)}")
        return given, None
    except Exception as failure:
        text = "".join(traceback.format_exception_only(failure)).strip()[:_MOST_FAILURE_CHARS]
        return [Pickled(text.encode(errors="replace"), [])] * count, failure
