"""What torch before 2.14 needs, since it has no `Backend` in Python."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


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
        library.impl("all_gather_into_tensor_out", all_gather_out, "CPU")
    return library
