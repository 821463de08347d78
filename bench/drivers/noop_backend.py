"""A torch backend that does nothing, to show what a program costs without communication."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

_TorchGroup: Any = dist.ProcessGroup


def new_group() -> Any:
    """Registers the backend, and returns a group of all ranks on it."""
    dist.Backend.register_backend("nothing", _Group, devices=["cpu"])
    return dist.new_group(backend="nothing")


def _done(tensors: list[Tensor]) -> Any:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


class NamedGroup(_TorchGroup):  # type: ignore[misc]
    """What torch requires of any backend in Python, apart from its calls."""

    def __init__(self, _store: object, rank: int, size: int, _timeout: object) -> None:
        super().__init__(rank, size)
        self._name = ""

    def getBackendName(self) -> str:
        return "nothing"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def setGroupDesc(self, _description: str) -> None:
        pass


class _Group(NamedGroup):
    """It waits for no peer, and leaves its outputs as they are."""

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Any:
        return _done(tensors) if opts.asyncOp else None

    broadcast = allreduce

    def all_gather_single(self, output: Tensor, _input: Tensor, opts: Any) -> Any:
        return _done([output]) if opts.asyncOp else None

    reduce_scatter_single = _allgather_base = _reduce_scatter_base = all_gather_single

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Any:
        """The one exception, as a decoder reads a token's number from the result."""
        for output in outputs[0]:
            output.copy_(inputs[0])
        return _done(inputs) if opts.asyncOp else None
