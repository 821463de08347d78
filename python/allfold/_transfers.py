"""A group's sends and receives of arrays."""

from typing import Any

from allfold._group_base import Array, GroupBase, MaybeWork
from allfold._stream import Stream, Work


class Transfers(GroupBase):
    """The calls between two ranks."""

    __slots__ = ()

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
