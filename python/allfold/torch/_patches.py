"""Two functions of torch's that we wrap, for the whole process. Other backends notice nothing."""

import functools
import sys
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from allfold.torch._methods import backend_of


@functools.cache
def apply() -> None:
    _replace_built_in_compression()
    _keep_float8_types()


def _replace_built_in_compression() -> None:
    """DDP's ``FP16_COMPRESS`` hook is written in C++, and asserts that a future holds a C++ list,
    which none made in Python can. Torch's Python hook with the same arithmetic takes its place."""
    ddp_class: Any = DistributedDataParallel
    register = ddp_class._register_builtin_comm_hook

    @functools.wraps(register)
    def register_for_any_backend(ddp: Any, comm_hook_type: c10d.BuiltinCommHookType) -> None:
        is_ours = backend_of(ddp.process_group, torch.device(ddp.device_type)) is not None
        if not (is_ours and comm_hook_type == c10d.BuiltinCommHookType.FP16_COMPRESS):
            register(ddp, comm_hook_type)
            return
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        ddp.logger._set_comm_hook_name(str(comm_hook_type))
        c10d._register_comm_hook(ddp.reducer, ddp.process_group, fp16_compress_hook)

    ddp_class._register_builtin_comm_hook = register_for_any_backend


def _keep_float8_types() -> None:
    """For NCCL's sake, newer versions of `dist.broadcast` view a float8 tensor as bytes. Ranks with
    different kinds of float8 would then seem to agree."""
    module: Any = distributed_c10d
    if (is_float8 := getattr(module, "_is_fp8", None)) is None:
        return

    def needs_viewing_as_bytes(tensor: torch.Tensor) -> bool:
        if not is_float8(tensor):
            return False
        return backend_of(sys._getframe(1).f_locals.get("group"), tensor.device) is None

    module._is_fp8 = needs_viewing_as_bytes
