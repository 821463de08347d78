"""What the parts of `Group` share."""

from typing import Any, TypeAlias

from allfold import _errors
from allfold._native import Group as NativeGroup
from allfold._native import Stream as NativeStream
from allfold._stream import Stream, Work

Array: TypeAlias = Any
"""Anything that has the buffer protocol or DLPack, in CPU or CUDA memory."""

MaybeWork: TypeAlias = Work | Any
"""`Work` from an async call, else `None`. With `Any`, callers need not rule `None` out."""


class GroupBase:
    """The native group and its default stream."""

    __slots__ = ("__weakref__", "_native", "_stream")
    _native: NativeGroup
    _stream: Stream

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

    def _on(self, call: str, async_op: bool, stream: Stream | None) -> NativeStream | None:
        if stream is None:
            return self._stream._native if async_op else None
        if isinstance(stream, Stream):
            return stream._native
        cause = f"the stream must be an allfold.Stream, not {type(stream).__name__}"
        if call in ("send", "recv", "send_object"):
            raise _errors.InvalidError(f'{call} on group "{self.name}" was refused: {cause}')
        self._native.refuse(call, TypeError(cause))
