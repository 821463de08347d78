"""A group's collectives on any objects that can be pickled.

Each call takes up to three collectives, its *steps*:

1. Every rank learns the *head* of every object: its sizes, and its stream if that is short.
2. The streams move, unless the heads have held all objects whole.
3. The buffers move, if there are any.

So all ranks know which steps will follow, and whether a rank has failed to pickle its object.
"""

import numbers
import operator
import pickle
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

from allfold import _errors, _native, _pickling
from allfold._group_base import GroupBase
from allfold._native import move_bytes, share_heads
from allfold._pickling import Pickled

_MOST_FAILURE_CHARS = 1000

# What moves each call's streams and buffers.
_COLLECTIVES = {
    "broadcast_object": "broadcast",
    "all_gather_object": "all_gather",
    "gather_object": "gather",
    "scatter_object": "scatter",
}

_ALL, _NONE = slice(None), slice(0)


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
        group = self._native
        if not _is_root(group, "broadcast_object", root):
            return _call(group, "broadcast_object", (), 0, slice(1), root, max_bytes)[0]
        _call(group, "broadcast_object", (obj,), 1, _NONE, root, max_bytes)
        return obj

    def all_gather_object(self, obj: Any, *, max_bytes: int | None = None) -> list[Any]:
        """Returns a copy of each rank's `obj`, in rank order."""
        return _call(self._native, "all_gather_object", (obj,), 1, _ALL, 0, max_bytes)

    def gather_object(
        self, obj: Any, root: int = 0, *, max_bytes: int | None = None
    ) -> list[Any] | Any:
        """Returns a copy of each rank's `obj` on the root, and `None` on the other ranks."""
        wanted = _ALL if _is_root(self._native, "gather_object", root) else _NONE
        return _call(self._native, "gather_object", (obj,), 1, wanted, root, max_bytes) or None

    def scatter_object(
        self, objects: Iterable[Any] | None = None, root: int = 0, *, max_bytes: int | None = None
    ) -> Any:
        """Returns a copy of this rank's item among the root's `objects`."""
        group, own = self._native, slice(self.rank, self.rank + 1)
        given, count = (objects, group.size) if _is_root(group, "scatter_object", root) else ((), 0)
        return _call(group, "scatter_object", given, count, own, root, max_bytes)[0]


def _is_root(group: _native.Group, name: str, root: int) -> bool:
    if not isinstance(root, (int, numbers.Integral)):
        group.refuse(name, TypeError(f"the root must be an integer, not {root!r}"))
    return group.rank == root


def _call(
    group: _native.Group,
    name: str,
    objects: Any,
    count: int,
    wanted: slice,
    root: int,
    max_bytes: int | None,
) -> list[Any]:
    """Gives `count` objects, and returns the `wanted` ones among those of all ranks."""
    if max_bytes is not None and not (isinstance(max_bytes, numbers.Integral) and max_bytes >= 0):
        group.refuse(name, ValueError(f"max_bytes must be an integer from zero, not {max_bytes!r}"))
    try:
        given, failure = _pickle(objects, count)
        heads = share_heads(group, name, given, failure is not None, root)
        if isinstance(heads, tuple):
            steps = _LaterSteps(group, name, given, root, *heads)
            if any(steps.have_failed):
                raise steps.share_failure() from failure
            streams, buffers = steps.move(wanted, max_bytes)
    except _errors.Error:
        raise
    except BaseException:
        # While pickling, or between two steps. The other ranks would wait for the next step, or
        # take this rank's next call for it.
        group.abort("it was interrupted in a blocking call")
        raise
    if isinstance(heads, tuple):
        return list(map(_pickling.loads, streams, buffers))
    if max_bytes is not None:
        what = f'{name} on group "{group.name}" was refused: the pickled data'
        _pickling.check_size(max(map(len, heads)), max_bytes, what)
    return list(map(pickle.loads, heads[wanted]))


class _LaterSteps(NamedTuple):
    """A call whose heads have not held its objects. The last three lists have an entry for each."""

    group: _native.Group
    name: str
    given: list[Pickled]
    root: int
    stream_bytes: list[int]
    buffer_bytes: list[int]
    have_failed: list[int]

    def move(
        self, wanted: slice, max_bytes: int | None
    ) -> tuple[list[memoryview], list[list[memoryview]]]:
        """Returns the stream and the buffers of each wanted object."""
        group, name, given, root, stream_bytes, buffer_bytes, _ = self
        collective, sizes = _COLLECTIVES[name], list(map(operator.add, stream_bytes, buffer_bytes))
        try:
            if max_bytes is not None:
                _pickling.check_size(max(sizes), max_bytes)
            _pickling.check_size(sum(sizes[wanted]))
            streams = list(map(_pickling.allocate, stream_bytes[wanted]))
        except (_errors.InvalidError, MemoryError) as cause:
            group.refuse(name, cause)
        move_bytes(
            group, name, 1, collective, [it.stream for it in given], streams, root, stream_bytes
        )
        if not any(buffer_bytes):
            return streams, [[]] * len(streams)
        try:
            rooms = [_pickling.room_for_buffers(it, max_bytes) for it in streams]
        except (_errors.InvalidError, MemoryError) as cause:
            group.refuse(name, cause)
        inputs = [buffer for it in given for buffer in it.buffers]
        outputs = [buffer for room in rooms for buffer in room]
        move_bytes(group, name, 2, collective, inputs, outputs, root, buffer_bytes)
        return streams, rooms

    def share_failure(self) -> _errors.Error:
        """The first rank that has failed tells the others why."""
        group, name, given, root, stream_bytes, _, have_failed = self
        failed = [index for index, has_failed in enumerate(have_failed) if has_failed]
        ranks = [int(root)] if _COLLECTIVES[name] in ("broadcast", "scatter") else failed
        length = min(stream_bytes[failed[0]], 4 * _MOST_FAILURE_CHARS)
        text = given[0].stream if group.rank == ranks[0] else bytearray(length)
        move_bytes(group, name, 1, "broadcast", [text], (), ranks[0], None)
        what = f"rank {ranks[0]} could not pickle its data: {text.decode(errors='replace')}"
        return _errors.make("Invalid", f'{name} on group "{group.name}" failed: {what}', ranks)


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
