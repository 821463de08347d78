"""Averages DDP's buckets, and moves them into group memory."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from allfold import _memory, _native, _torch_internals
from allfold._errors import Error
from allfold._torch_internals import c10d, untraced
from allfold.torch import _ddp, _errors
from allfold.torch._routes import member_of
from allfold.torch._work import Work

# DDP allocates its buckets itself, and its views of them follow only if the storage stays.
_CAN_MOVE = _torch_internals.can_swap_memory()
_AVERAGE = c10d.AllreduceOptions()
_AVERAGE.reduceOp = c10d.ReduceOp(c10d.ReduceOp.AVG)

_served: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def serve(ddp: DistributedDataParallel) -> None:
    member_of(ddp.process_group)
    if ddp not in _served:
        _ddp.register_hook(ddp.reducer, _Buckets(ddp), _Buckets.average)
        _served.add(ddp)


@untraced
class _Buckets:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.proxy(ddp)
        self._in_flight: list[Future[Tensor]] = []
        # For each bucket that has been here, its group memory if it has any.
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, _native.Memory | None] = (
            weakref.WeakKeyDictionary()
        )

    def average(self, bucket: Any) -> Future[Tensor]:
        """DDP leaves the division to its hook, and here the fold does it."""
        if not _torch_internals.divides_by_initial_world_size(self._ddp):
            message = "use_group_memory needs a Join with divide_by_initial_world_size=True"
            raise _errors.make("Invalid", message, [])
        group, gradients = self._ddp.process_group, bucket.buffer()
        member = member_of(group)
        if gradients.is_sparse:
            work = group.allreduce([gradients.div_(member.size)])
            future: Future[Tensor] = work.get_future().then(lambda done: done.wait()[0])
            return future
        storage = gradients.untyped_storage()
        self._move_in(storage, member.native)
        self._in_flight = [future for future in self._in_flight if not future.done()]
        try:
            future = _average(group, gradients, lambda: self._move_out_if_quarantined(storage))
        except Error:
            # An earlier bucket may be moving out, which must end before the program hears.
            for earlier in self._in_flight:
                with contextlib.suppress(RuntimeError):
                    earlier.wait()
            raise
        self._in_flight.append(future)
        return future

    def _move_in(self, storage: torch.UntypedStorage, group: _native.Group) -> None:
        """Moves a bucket into group memory on its second use, since DDP uses many just once."""
        is_known = storage in self._known
        self._known.setdefault(storage)
        # One that cannot be resized has been moved already, or NumPy has its address.
        if (
            is_known
            and _CAN_MOVE
            and storage.resizable()
            and group.gains_from_group_memory(len(storage))
        ):
            try:
                memory = group.alloc(len(storage))
            except Error:
                return  # The peers need not know, as each rank chooses its own route.
            view = _memory.view(memory.address, len(storage), memory)
            _move(storage, torch.frombuffer(view, dtype=torch.uint8))
            self._known[storage] = memory

    def _move_out_if_quarantined(self, storage: torch.UntypedStorage) -> None:
        """After a failure, moves a bucket to private memory if a frozen peer may still write it."""
        if (memory := self._known[storage]) is not None and memory.is_borrowed:
            _move(storage, torch.empty(len(storage), dtype=torch.uint8, device="cpu"))
            self._known[storage] = None


def _average(group: Any, gradients: Tensor, on_failure: Callable[[], None]) -> Future[Tensor]:
    work = group.allreduce([gradients], _AVERAGE)
    if isinstance(work, Work):
        return work.future_of_bucket(on_failure)

    # The call has gone through the dispatcher.
    def bucket_of(done: Future[list[Tensor]]) -> Tensor:
        try:
            done.wait()
        except Exception:
            on_failure()
            raise
        return gradients

    future: Future[Tensor] = work.get_future().then(bucket_of)
    return future


def _move(storage: torch.UntypedStorage, room: Tensor) -> None:
    other = room.untyped_storage()
    other.copy_(storage)
    _torch_internals.swap_memory(storage, other)
