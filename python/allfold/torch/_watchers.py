"""What can watch or rewrite a call in torch's dispatcher. While anything may, calls go there."""

import os

import torch

from allfold import _native, _torch_internals
from allfold._register import is_switched_on
from allfold._torch_internals import c10d
from allfold.torch import _tensors, _versions


def for_new_group(reasons: set[object]) -> _native.Watchers:
    """What tells which calls must go through the dispatcher. While `reasons` has any item, all must.
    The group adds its hooks to it, of which only it knows."""
    checks_nans = hasattr(c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
    if (
        is_switched_on("ALLFOLD_TORCH_DISPATCHER")
        or _versions.is_untested()
        or checks_nans
        or is_recorder_requested()
    ):
        reasons.add("always")
    symbols, keys = _torch_internals.WATCHER_SYMBOLS, _torch_internals.default_dispatch_keys()
    return _native.Watchers(symbols, keys, reasons, _tensors.PLAIN_TYPES, torch.is_grad_enabled)


def is_recorder_requested() -> bool:
    """Torch attaches its flight recorder to every group, so only a size that was set counts."""
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(c10d, "FlightRecorderHook") and int(size or 0) > 0
