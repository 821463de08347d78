"""Torch futures for calls."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.futures import Future

from allfold.torch import _order, _streams
from allfold.torch._calls import Call, Deferred

_T = TypeVar("_T")

# Older versions store an exception as the value, which crashes DDP. Raising in `then` is safe.
_CAN_FAIL = hasattr(torch._C.Future, "_set_exception")


class _Future(Future[_T]):
    def __init__(self, call: Call | Deferred | None, stream: _streams.Stream) -> None:
        # Told of the device, torch orders streams after what the callbacks queue on it.
        super().__init__(devices=None if stream is None else [stream.device])
        self._call = call

    def wait(self) -> _T:
        """Torch's own wait does not notice Ctrl-C, so ours comes first."""
        if self._call is not None:
            self._call.finish()
        return super().wait()


def future_of(call: Call | Deferred | None, result: list[Tensor]) -> Future[list[Tensor]]:
    may_have_collective_callbacks = call is not None and call.kind not in ("send", "recv")
    # Torch has callbacks wait for the stream that is current at the end, so that one is idle.
    return _future(call, result, _streams.side_stream(result), may_have_collective_callbacks)


def future_of_bucket(
    call: Call | Deferred | None, gradients: Tensor, on_failure: Callable[[], None]
) -> Future[Tensor]:
    """For DDP alone, which adds no callback. So the next bucket need not wait in a queue."""
    return _future(call, gradients, None, False, on_failure)


def _future(
    call: Call | Deferred | None,
    result: _T,
    stream: _streams.Stream,
    reserves_an_entry: bool,
    on_failure: Callable[[], None] = lambda: None,
) -> Future[_T]:
    future: Future[_T] = _Future(call, stream)
    if call is None:
        with _streams.using(stream):
            future.set_result(result)
        return future
    handed_out = future if _CAN_FAIL else future.then(Future.wait)

    def complete(entry: _order.Entry | None) -> None:
        with _order.running_in(entry), _streams.using(stream):
            try:
                call.wait()
            except Exception as error:
                try:
                    on_failure()
                finally:
                    future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(result)

    if call.has_ended():
        complete(None)
    else:
        entry = _order.reserve_for_callbacks(call.group) if reserves_an_entry else None
        if isinstance(call, Call) and call.kind in ("send", "recv"):
            # We can't see a wait for a future, so it counts as one from now on.
            call.when_done(call.works[-1].waiter().close)
        call.when_done(lambda: complete(entry))
    return handed_out
