"""What can watch or rewrite a call in torch's dispatcher. While anything may, calls go there."""

import functools
import os

import torch
from torch._C import _distributed_c10d as c10d

from allfold import _native
from allfold._register import is_switched_on
from allfold.torch import _versions


def for_new_group() -> _native.Watchers | None:
    """What tells which calls must go through the dispatcher, or `None` if all must.

    Only the group knows of the hooks that a program registers on it.
    """
    checks_nans = hasattr(c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
    if (
        is_switched_on("ALLFOLD_TORCH_DISPATCHER")
        or _versions.is_untested()
        or checks_nans
        or is_recorder_requested()
    ):
        return None
    return _ask_libtorch()


def is_recorder_requested() -> bool:
    """Torch attaches its flight recorder to every group, so only a size that was set counts."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(c10d, "FlightRecorderHook") and int(size or 0) > 0


@functools.cache
def _ask_libtorch() -> _native.Watchers | None:
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    default_keys = (key_set(key.BackendSelect) | key_set(key.ADInplaceOrView)).raw_repr()
    try:
        return _native.Watchers(
            default_keys, torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled
        )
    except LookupError:
        return None
