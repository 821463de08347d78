"""The operators of torch's dispatcher that make calls, and the methods that they stand for."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from allfold._torch_internals import c10d


class Operator(NamedTuple):
    name: str
    """In `torch.ops.c10d`."""
    collective: str | None
    """The core's name for it, or `None` for a send or a receive."""
    options: type | None
    methods: str
    """The names of its method in all supported versions, newest first."""

    @property
    def method(self) -> str:
        """This version's name."""
        return next(name for name in self.methods.split() if hasattr(c10d.ProcessGroup, name))

    @property
    def overload(self) -> Any:
        return getattr(torch.ops.c10d, self.name).default


_ALL = [
    Operator("allreduce_", "all_reduce", c10d.AllreduceOptions, "allreduce"),
    Operator(
        "allreduce_coalesced_", "all_reduce", c10d.AllreduceCoalescedOptions, "allreduce_coalesced"
    ),
    Operator("reduce_", "reduce", c10d.ReduceOptions, "reduce"),
    Operator("broadcast_", "broadcast", c10d.BroadcastOptions, "broadcast"),
    Operator("allgather_", "all_gather", c10d.AllgatherOptions, "allgather"),
    Operator("allgather_coalesced_", "all_gather", c10d.AllgatherOptions, "allgather_coalesced"),
    Operator(
        "_allgather_base_", "all_gather", c10d.AllgatherOptions, "all_gather_single _allgather_base"
    ),
    Operator(
        "allgather_into_tensor_coalesced_",
        "all_gather",
        c10d.AllgatherOptions,
        "all_gather_single_coalesced allgather_into_tensor_coalesced",
    ),
    Operator("reduce_scatter_", "reduce_scatter", c10d.ReduceScatterOptions, "reduce_scatter"),
    Operator(
        "_reduce_scatter_base_",
        "reduce_scatter",
        c10d.ReduceScatterOptions,
        "reduce_scatter_single _reduce_scatter_base",
    ),
    Operator(
        "reduce_scatter_tensor_coalesced_",
        "reduce_scatter",
        c10d.ReduceScatterOptions,
        "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
    ),
    Operator("gather_", "gather", c10d.GatherOptions, "gather"),
    Operator(
        "gather_into_tensor_", "gather", c10d.GatherOptions, "gather_single gather_into_tensor"
    ),
    Operator("scatter_", "scatter", c10d.ScatterOptions, "scatter"),
    Operator("alltoall_", "all_to_all", c10d.AllToAllOptions, "alltoall"),
    Operator(
        "alltoall_base_", "all_to_all", c10d.AllToAllOptions, "all_to_all_single alltoall_base"
    ),
    Operator("barrier", "barrier", c10d.BarrierOptions, "barrier"),
    Operator("monitored_barrier_", "barrier", c10d.BarrierOptions, "monitored_barrier"),
    Operator("send", None, None, "send"),
    Operator("recv_", None, None, "recv"),
    Operator("recv_any_source_", None, None, "recv_anysource"),
]

OPERATORS = [operator for operator in _ALL if hasattr(torch.ops.c10d, operator.name)]


def tensors_in(arguments: object) -> Iterator[Tensor]:
    if isinstance(arguments, Tensor):
        yield arguments
    elif isinstance(arguments, (list, tuple)):
        for item in arguments:
            yield from tensors_in(item)
