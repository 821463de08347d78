"""Compares a send with its receive, through messages of allfold's own."""

import array

from allfold import _native

Payload = tuple[int, int]
"""The code of a dtype, and a length in bytes."""

# Above all of torch's tags.
_FIRST_ANSWER_TAG = 1 << 32


class Handshake:
    """The sender sends a header, and the receiver answers if that fits. The inner backend would hang,
    or end the process, on a message that does not."""

    number: int
    """Tells the sender's messages apart. A receive learns it from the header."""

    def __init__(
        self,
        native: _native.Group,
        is_send: bool,
        address: tuple[int | None, int],
        payload: Payload,
        number: int,
    ) -> None:
        self._native, self._payload, self.is_send = native, payload, is_send
        (self.peer, self._tag), self.number = address, number
        self._header = array.array("Q", [*payload, number])
        self.work = self._post(is_send, self._header, self._tag)
        """It ends when the other rank's message has come."""
        if is_send:
            self.work = self._post(False, bytearray(), _FIRST_ANSWER_TAG + number)

    def complete(self, checker: _native.Checker) -> int:
        """Call it once, when `work` has ended. It returns the peer, or raises."""
        self.work.wait()
        self.peer = peer = self.work.source
        assert peer is not None
        if not self.is_send:
            code, length, self.number = self._header
            if (code, length) != self._payload:
                checker.declare_mismatch((peer, self._tag), (code, length), self._payload)
                checker.check_health()
            self._post(True, bytearray(), _FIRST_ANSWER_TAG + self.number)
        return peer

    def _post(self, is_send: bool, data: object, tag: int) -> _native.Work:
        return _native.transfer(self._native, self._native.stream, is_send, data, self.peer, tag)
