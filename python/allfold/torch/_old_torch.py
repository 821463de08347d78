"""What torch before 2.14 needs, since it has no `Backend` in Python."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


class StandIn:
    """Answers what torch's Python code asks of a device's backend."""

    supports_splitting = False
    supports_shrinking = False
    supports_coalescing = False
    supports_time_estimate = False

    def __init__(self, group: Any) -> None:
        self.supports_tensor_alloc = group.supports_tensor_alloc
        self.allocate_tensor = group.allocate_tensor

    def name(self) -> str:
        return "allfold"


@functools.cache
def route_all_gather_out_through_python() -> object:
    """The C++ kernel of this functional collective, which Inductor emits, never looks for a
    group's Python methods. Its replacement does the same for any group, but from Python."""

    def all_gather_out(input: Tensor, group_size: int, group_name: Any, *, out: Tensor) -> Tensor:
        group = c10d._resolve_process_group(group_name)
        c10d._register_work(out, group._allgather_base(out, input.contiguous()))
        return out

    library: Any = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for device in "CPU", "CUDA":
            library.impl("all_gather_into_tensor_out", all_gather_out, device)
    return library
