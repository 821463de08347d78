"""Tells of the operations that change a tensor's shape in place, such as ``unsqueeze_``.

They add to the version that all views of a storage share, just as a write does, and leave no other
trace if the view is gone by then. So they must be seen as they happen. Each gets a kernel that
reports it and then runs torch's own, at a cost of a few microseconds.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from allfold.torch._dynamo import untraced_function

Listener = Callable[[Tensor, bool], None]
"""Takes the tensor, and whether it is leaving its storage."""

# The dispatch key whose kernels count versions.
_KEY = "ADInplaceOrView"
_OPERATIONS = "as_strided_ resize_ resize_as_ set_ squeeze_ t_ transpose_ unsqueeze_"


def report_to(listener: Listener) -> object:
    """Calls `listener` just before each such operation, for as long as the result lives."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    for name in _OPERATIONS.split():
        overloads = getattr(torch.ops.aten, name)
        for operation in (getattr(overloads, overload) for overload in overloads.overloads()):
            if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _KEY):
                kernel = _reporting(torch.library.get_kernel(operation, _KEY), name, listener)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    library.impl(operation, kernel, _KEY, with_keyset=True, allow_override=True)
    return library


def _reporting(original: Any, name: str, listener: Listener) -> Callable[..., Any]:
    @untraced_function
    def kernel(keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch._C._has_storage(tensor):
            listener(tensor, name == "set_")
        return original.call_boxed(keys, tensor, *args, **kwargs)

    return kernel
