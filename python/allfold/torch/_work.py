"""The handles that torch gets for calls."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allfold import _native
from allfold._errors import Error
from allfold._torch_internals import c10d, untraced
from allfold.torch import _backward, _errors, _futures, _streams

_OP_TYPES = {
    "all_gather": "ALLGATHER",
    "all_reduce": "ALLREDUCE",
    "all_to_all": "ALLTOALL",
    "reduce_scatter": "REDUCE_SCATTER",
}


def seconds(timeout: timedelta | None) -> float | None:
    """Torch writes "no time-out" as zero, or as -1 ms."""
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def op_type(name: str) -> int:
    """Torch's number for the call that the core has this name for."""
    return int(getattr(c10d.OpType, _OP_TYPES.get(name, name.upper())))


@untraced
class Work(dist.Work):
    """The native module makes it, and sets `call` and `tensors`."""

    __slots__ = ("__dict__", "call", "tensors")

    call: _native.Call | None
    """`None` for a blocking call, which has ended."""
    tensors: list[Tensor]
    """The result. The call keeps its inputs alive only until the program has seen it end."""
    _future: Future[list[Tensor]] | None = None
    _outcome: _futures.CallFuture[int] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if (call := self.call) is None:
            return True
        if timeout:
            call.wait(seconds(timeout))
            return True
        if self._outcome is not None:
            self._outcome.wait_for_call()
        call.wait()
        return True

    def block_current_stream(self) -> None:
        """No stream may wait for another process, so this thread does."""
        self.wait()

    def is_completed(self) -> bool:
        has_ended = self.call is None or self.call.has_ended()
        if has_ended:
            self.exception()
        return has_ended

    def exception(self) -> Error | None:
        try:
            if self.call is not None and self.call.has_ended():
                self.call.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return self.tensors

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            call, result = self.call, self.result()
            # Torch has callbacks wait for the stream that is current at the end, so that one is idle.
            future = _futures.future_of(call, result, _streams.side_stream(result))
            if call is not None:
                _backward.notice_future(call, result, future.wait_for_call)
            self._future = _futures.for_torch(future)
        return self._future

    def future_of_bucket(self, on_failure: Callable[[], None]) -> Future[Tensor]:
        return _futures.for_torch(_futures.future_of(self.call, self.result()[0], None, on_failure))

    def get_future_result(self) -> Future[int]:
        if self._outcome is None:
            self._outcome = _futures.future_of_outcome(self.call)
        return self._outcome

    def source_rank(self) -> int:
        if (source := self.call and self.call.source) is None:
            raise _errors.make("Invalid", "only a receive that has ended has a source", [])
        return source

    _source_rank = source_rank

    def _get_sequence_number(self) -> int:
        return 0 if self.call is None else self.call.sequence_number

    def _get_op_type(self) -> int:
        return op_type("unknown" if self.call is None else self.call.name)

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=0 if self.call is None else self.call.timeout)


def ended_work() -> Work:
    work = Work()
    work.call, work.tensors = None, []
    return work


@untraced
class CoalescedWork(dist.Work):
    """The calls that were made under one coalescing manager."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        """`timeout` is for each call."""
        return all(work.wait(timeout) for work in self._works)

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Error | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future[list[Tensor]]:
        futures: list[Any] = [work.get_future() for work in self._works]

        def result(_: object) -> list[Tensor]:
            return [tensor for future in futures for tensor in future.wait()]

        return torch.futures.collect_all(futures).then(result)
