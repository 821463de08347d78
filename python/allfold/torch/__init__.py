"""What torch programs can use beyond ``init_process_group("allfold")``, which needs no import."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allfold import _memory, _register
from allfold.torch import _buckets, _errors
from allfold.torch._methods import backend_of
from allfold.torch._replica import Replica
from allfold.torch._routes import member_of

__all__ = ["Replica", "empty", "is_in_use", "replace_gloo", "use_group_memory"]

# Torch has done this already, unless it was told to load no plug-ins.
_register.register()


def replace_gloo() -> None:
    """From now on, groups that ask for Gloo get allfold, as with ``ALLFOLD_REPLACE_GLOO=1``."""
    _register.was_asked_to_replace_gloo = True


def is_in_use(group: dist.ProcessGroup | None = None) -> bool:
    """Whether allfold serves the CPU tensors of `group`, or of the default group, under any name."""
    return backend_of(dist.group.WORLD if group is None else group, torch.device("cpu")) is not None


def empty(
    shape: int | Iterable[int],
    *,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """A tensor in shared memory, which the ranks of `group` use in place, with no staging.

    Only this rank takes part. Each tensor is a mapping in every rank, so make few and slice them.
    """
    native = member_of(group).native
    like = torch.empty(_memory.lengths(shape), dtype=dtype, device="meta")
    if like.numel() == 0:
        return torch.empty_like(like, device="cpu")
    flat = torch.frombuffer(_memory.allocate(native, like.nbytes), dtype=like.dtype)
    return flat.resize_(like.shape)


def use_group_memory(model: torch.nn.Module) -> None:
    """Has DDP and FSDP2, wherever they are in `model`, keep what they exchange in group memory.

    Every rank calls it, after wrapping or sharding the model. It takes the place of a DDP
    communication hook. Gradients may then lie in memory that a forked child shares.
    """
    # It is slow to import, and a program that uses it has done so.
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    parts = [it for it in model.modules() if isinstance(it, (DistributedDataParallel, sharded))]
    if not parts:
        message = "use_group_memory needs a model with DistributedDataParallel or fully_shard"
        raise _errors.make("Invalid", message, [])
    for part in parts:
        if not isinstance(part, DistributedDataParallel):
            _serve_sharded(part)
        elif part.device_type == "cpu":
            _buckets.serve(part)


def _serve_sharded(module: Any) -> None:
    meshes = {it.device_mesh for it in module.parameters() if hasattr(it, "device_mesh")}
    if all(mesh.device_type == "cpu" for mesh in meshes):
        for mesh in meshes:
            member_of(mesh.get_group(mesh.ndim - 1))  # It refuses another backend's.
        module.set_allocate_memory_from_process_group_for_comm(True)
