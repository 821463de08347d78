"""Torch futures, and the order of the collectives that their callbacks make.

A callback runs on another thread, and may make collectives, as PowerSGD's does. If the thread
that asked for the future made its next collective meanwhile, the two would be numbered in a
different order on each rank. So that collective waits until the callbacks have returned.
"""

import os
import threading

import torch
from torch import Tensor
from torch.futures import Future

from allfold import _callbacks, _native
from allfold.torch._calls import Call

# For each future whose callbacks may make collectives: who asked for it, and on which group.
UNDER_WAY: dict[threading.Event, tuple[int, _native.Group]] = {}

# Older versions store an exception as the value, which crashes DDP. Raising in `then` is safe.
_CAN_FAIL = hasattr(torch._C.Future, "_set_exception")


def future_of(call: Call | None, result: list[Tensor], may_call_back: bool) -> Future[list[Tensor]]:
    future: Future[list[Tensor]] = Future()
    if call is None:
        future.set_result(result)
        return future
    handed_out = future if _CAN_FAIL else future.then(Future.wait)
    returned = threading.Event()

    def complete() -> None:
        try:
            call.wait()
        except Exception as error:
            future.set_exception(error)  # type: ignore[arg-type]
        else:
            future.set_result(result)

    def complete_with_callbacks() -> None:
        try:
            complete()
            await_callbacks()
        finally:
            UNDER_WAY.pop(returned, None)
            returned.set()

    if call.has_ended():
        complete()
        return handed_out
    if may_call_back and call.kind not in ("send", "recv"):
        UNDER_WAY[returned] = threading.get_ident(), call.group
    _callbacks.when_done(call.works[-1], complete_with_callbacks)
    return handed_out


def await_callbacks(group: _native.Group | None = None) -> None:
    """Waits for the callbacks of the futures that this thread has asked for."""
    me = threading.get_ident()
    for returned, (thread, its_group) in UNDER_WAY.copy().items():
        if thread == me and group in (None, its_group):
            returned.wait()


os.register_at_fork(after_in_child=UNDER_WAY.clear)
