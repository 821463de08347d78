"""A call that the inner backend makes, and torch's handle for it."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allfold import _callbacks, _native
from allfold._errors import Error, LateError
from allfold._torch_internals import c10d, untraced
from allfold.torch import _errors
from allfold.torch._work import op_type
from allfold.torch._wrapping.handshake import Handshake

Launch = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A method of the inner backend, and its arguments."""


class Call:
    """It is open until the inner call has ended, or the group has failed."""

    check: _native.Check | None = None
    """Only for a collective."""
    posted: _native.Posted | None = None
    """The core's side. A send or a receive gets one when its deadline starts."""
    handshake: Handshake | None = None
    """Only for a send or a receive."""
    is_over = False
    error: Error | None = None
    _listeners: list[Callable[[], None]] | None = None

    @property
    def name(self) -> str:
        if self.handshake is not None:
            return "send" if self.handshake.is_send else "recv"
        return "unknown" if self.check is None else self.check.name

    def finish(self, error: Error | None = None) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True
            if self._listeners:
                self._notify()

    def when_over(self, listener: Callable[[], None]) -> None:
        """`listener` must not block."""
        vars(self).setdefault("_listeners", []).append(listener)
        if self.is_over:
            self._notify()

    def _notify(self) -> None:
        """Two threads may be here at once, and each listener goes to one of them."""
        with contextlib.suppress(IndexError):
            while self._listeners:
                self._listeners.pop()()

    def raise_error(self) -> None:
        """Raises a copy, since a traceback would keep the program's frames alive."""
        if self.error is not None:
            raise _errors.reworded(self.error, str(self.error))

    def timed_out(self, seconds: float) -> Error:
        return _errors.make("TimedOut", f"{self.name} did not end within {seconds} s", [])


@untraced
class CallWork(dist.Work):
    """What the handles of both kinds of inner backend have in common."""

    call: Call
    tensors: list[Tensor]
    _outcome: Future[int] | None = None

    def is_completed(self) -> bool:
        return self.call.is_over

    def block_current_stream(self) -> None:
        self.wait()

    def synchronize(self) -> None:
        self.wait()

    def exception(self) -> Error | None:
        return self.call.error if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self.tensors

    def get_future_result(self) -> Future[int]:
        if self._outcome is None:
            call, outcomes = self.call, c10d.WorkResult
            future = self._outcome = Future[int]()

            def complete() -> None:
                failed = (
                    outcomes.TIMEOUT if isinstance(call.error, LateError) else outcomes.COMM_ERROR
                )
                future.set_result(int(outcomes.SUCCESS if call.error is None else failed))

            call.when_over(lambda: _callbacks.soon(complete))
        return self._outcome

    def source_rank(self) -> int:
        handshake = self.call.handshake
        if handshake is None or handshake.is_send or handshake.peer is None:
            raise _errors.make("Invalid", "only a receive that has ended has a source", [])
        return handshake.peer

    _source_rank = source_rank

    def _get_sequence_number(self) -> int:
        return 0 if self.call.posted is None else self.call.posted.number

    def _get_op_type(self) -> int:
        return op_type(self.call.name)

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self.call.check and self.call.check.timeout or 0)
