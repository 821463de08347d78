"""A group's sends, receives and probes."""

from types import EllipsisType
from typing import Any

from allfold import _pickling
from allfold._errors import InvalidError
from allfold._group_base import Array, GroupBase, MaybeWork
from allfold._native import (
    Message,
    Status,
    matched_probe,
    probe,
    recv_array,
    recv_object,
    send_pickle,
    sendrecv,
    transfer,
)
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
            return Work(transfer(self._native, on, True, data, to, tag))
        transfer(self._native, None, True, data, to, tag)
        return None

    def recv(
        self,
        data: Array,
        source: int | None = None,
        tag: int | None = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> Any:
        """Receives a message of exactly this type and length. `None` stands for any source, or any
        tag. Returns the sender, or if async a `Work` whose `source` and `tag` will be set."""
        if (async_op or stream is not None) and (on := self._on("recv", async_op, stream)):
            return Work(transfer(self._native, on, False, data, source, tag))
        return transfer(self._native, None, False, data, source, tag)

    def sendrecv(
        self,
        data: Array,
        to: int | None,
        out: Array,
        source: int | None,
        tag: int = 0,
        recv_tag: int | EllipsisType | None = ...,
    ) -> None:
        """Sends `data` to one rank while it receives `out` from another, so it cannot deadlock.

        `None` for `to` or `source` skips that half, as at the edge of a grid. The receive has the
        send's `tag`, unless `recv_tag` gives another, or `None` for any.
        """
        sendrecv(self._native, data, to, out, source, tag, tag if recv_tag is ... else recv_tag)

    def probe(self, source: int | None = None, tag: int | None = None) -> Status:
        """Waits for a message, and describes it without receiving it. Threads that may want the
        same messages need `matched_probe`."""
        return probe(self._native, source, tag, True)

    def try_probe(self, source: int | None = None, tag: int | None = None) -> Status | None:
        """`probe`, which returns `None` at once if no such message has arrived."""
        return probe(self._native, source, tag, False)

    def matched_probe(self, source: int | None = None, tag: int | None = None) -> Message:
        """Waits for a message, and sets it aside for this caller to receive."""
        return matched_probe(self._native, source, tag, True)

    def try_matched_probe(
        self, source: int | None = None, tag: int | None = None
    ) -> Message | None:
        """`matched_probe`, which returns `None` at once if no such message has arrived."""
        return matched_probe(self._native, source, tag, False)

    def recv_array(
        self,
        source: int | None = None,
        tag: int | None = 0,
        dtype: Any = None,
        *,
        max_bytes: int | None = None,
    ) -> Array:
        """Receives a message of any length into a new NumPy array with one axis.

        Records and strings need their `dtype`. A message above `max_bytes`, or above this
        machine's memory, is refused, and stays waiting.
        """
        return recv_array(self._native, source, tag, dtype, max_bytes)

    def send_object(
        self,
        obj: object,
        to: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream | None = None,
    ) -> MaybeWork:
        """Pickles `obj`, and sends it as one message. A blocking call sends its large arrays from
        where they are. An async one copies them, so the program may change `obj` at once."""
        try:
            message = _pickling.dump_message(obj)
        except Exception as cause:
            refusal = f'send_object on group "{self.name}" was refused'
            raise InvalidError(f"{refusal}: the object cannot be pickled: {cause}") from cause
        if (async_op or stream is not None) and (on := self._on("send_object", async_op, stream)):
            whole = message if isinstance(message, bytes) else b"".join(message)
            return Work(send_pickle(self._native, on, whole, to, tag))
        send_pickle(self._native, None, message, to, tag)
        return None

    def recv_object(
        self, source: int | None = None, tag: int | None = 0, *, max_bytes: int | None = None
    ) -> Any:
        """Receives what `send_object` sent. It unpickles that, so the sender can run any code here.

        A message above `max_bytes`, or above this machine's memory, is refused, and stays waiting.
        """
        return recv_object(self._native, source, tag, max_bytes)
