"""What can watch or rewrite a call in torch's dispatcher. While anything may, calls go there."""

import functools
import os
from collections.abc import Callable

import torch
from torch._C import _distributed_c10d as c10d

from allfold import _native
from allfold._register import is_switched_on
from allfold.torch import _versions

# What a thread turns on for a dispatch mode, `torch.func`, functionalization, export or a trace.
_MODE_KEYS = (
    "Python",
    "PreDispatch",
    "PythonDispatcher",
    "FuncTorchDynamicLayerFrontMode",
    "Functionalize",
    "VmapMode",
    "Tracer",
    "Fake",
)


def for_new_group() -> Callable[[object], bool]:
    """Returns what says, from a call's arguments, whether it must go through the dispatcher.

    Only the group knows of the hooks that a program registers on it.
    """
    checks_nans = hasattr(c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
    if (
        is_switched_on("ALLFOLD_TORCH_DISPATCHER")
        or _versions.is_untested()
        or checks_nans
        or is_recorder_requested()
    ):
        return _always
    return _ask_libtorch()


def is_recorder_requested() -> bool:
    """Torch attaches its flight recorder to every group, so only a size that was set counts."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(c10d, "FlightRecorderHook") and int(size or 0) > 0


def _always(arguments: object) -> bool:
    return True


@functools.cache
def _ask_libtorch() -> Callable[[object], bool]:
    keys = [torch._C._parse_dispatch_key(name) for name in _MODE_KEYS]
    numbers = [int(key) for key in keys if key is not None]  # type: ignore[call-overload]
    try:
        watchers = _native.Watchers(
            numbers, torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled
        )
    except LookupError:
        return _always
    return watchers.would_see
