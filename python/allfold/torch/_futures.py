"""Torch futures for calls."""

import torch
from torch import Tensor
from torch.futures import Future

from allfold.torch import _order, _streams
from allfold.torch._calls import Call, Deferred

# Older versions store an exception as the value, which crashes DDP. Raising in `then` is safe.
_CAN_FAIL = hasattr(torch._C.Future, "_set_exception")


class _Future(Future[list[Tensor]]):
    def __init__(self, call: Call | Deferred | None, stream: _streams.Stream) -> None:
        # Told of the device, torch orders streams after what the callbacks queue on it.
        super().__init__(devices=None if stream is None else [stream.device])
        self._call = call

    def wait(self) -> list[Tensor]:
        """Torch's own wait does not notice Ctrl-C, so ours comes first."""
        if self._call is not None:
            self._call.finish()
        return super().wait()


def future_of(call: Call | Deferred | None, result: list[Tensor]) -> Future[list[Tensor]]:
    # Torch has callbacks wait for the stream that is current at the end, so that one is idle.
    stream = _streams.aside(result)
    future = _Future(call, stream)
    if call is None:
        with _streams.using(stream):
            future.set_result(result)
        return future
    handed_out = future if _CAN_FAIL else future.then(Future.wait)

    def complete(place: _order.Place | None) -> None:
        with _order.acting_for(place), _streams.using(stream):
            try:
                call.wait()
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(result)

    if call.has_ended():
        complete(None)
    else:
        is_collective = call.kind not in ("send", "recv")
        place = _order.hold_for_callbacks(call.group) if is_collective else None
        call.when_done(lambda: complete(place))
    return handed_out
