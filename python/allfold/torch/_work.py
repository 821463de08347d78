"""The handle that torch gets for a call."""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import FrameType

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allfold._errors import Error
from allfold.torch import _errors, _futures
from allfold.torch._calls import Call, Deferred
from allfold.torch._dynamo import untraced


def seconds(timeout: timedelta | None) -> float | None:
    """Torch writes "no time-out" as zero, or as -1 ms."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


@untraced
class Work(dist.Work):
    def __init__(self, call: Call | Deferred | None, result: list[Tensor]) -> None:
        """`call` is `None` if it was a blocking one, and has ended."""
        super().__init__()
        self._call, self._result = call, result
        self._future: Future[list[Tensor]] | None = None

    def __del__(self) -> None:
        if self._call is not None:
            self._call.drop()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is not None:
            self._call.wait(seconds(timeout))
        return True

    def wait_seconds(self, limit: float | None) -> None:
        """Here zero is a limit like any other."""
        if self._call is not None:
            self._call.wait(limit)

    def block_current_stream(self) -> None:
        """No stream may wait for another process, so this thread does."""
        self.wait()

    def is_completed(self) -> bool:
        if self._call is None:
            return True
        has_ended = self._call.has_ended()
        if has_ended:
            self.exception()
        return has_ended

    def exception(self) -> Error | None:
        try:
            if self._call is not None and self._call.has_ended():
                self._call.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self._result

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = _futures.future_of(self._call, self._result)
        return self._future

    def future_of_bucket(self, on_failure: Callable[[], None]) -> Future[Tensor]:
        return _futures.future_of_bucket(self._call, self._result[0], on_failure)

    def source_rank(self) -> int:
        source = self._call.works[-1].source if isinstance(self._call, Call) else None
        if source is None:
            raise _errors.make("Invalid", "only a receive that has ended has a source", [])
        return source

    _source_rank = source_rank


def is_for_ddp_join() -> bool:
    """For `allreduce`: whether `Join` is counting the ranks that still have data.

    DDP then keeps only the C++ half of the handle, whose own `wait` never returns. So the group
    must keep the Python half until the next step's.
    """
    frame: FrameType | None = sys._getframe(1)
    # Above are the group's method, `dist.all_reduce` and the wrappers of that.
    for _ in range(7):
        if frame is None:
            break
        if frame.f_code.co_name == "notify_join_context":
            return True
        frame = frame.f_back
    return False
