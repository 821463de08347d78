"""The kernels that we put into torch's dispatcher, for the whole process.

None replaces a backend's kernel, as Python could call that only with the GIL held, and Gloo then
deadlocks. Each sits at a dispatch key above, and passes other backends' calls down.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allfold._torch_internals import dispatch_keys_below, schema_of
from allfold.torch._methods import backend_of
from allfold.torch._operators import OPERATORS, Operator, tensors_in

_TorchGroup: Any = dist.ProcessGroup

Arguments = dict[str, Any]
"""An operator's, by name and in order."""

Kernel = Callable[[Arguments, Callable[[Arguments], Any]], Any]
"""It also gets what passes the call on to the next dispatch key."""

_registered: set[tuple[str, str]] = set()
_registering = threading.Lock()


@functools.cache
def library(namespace: str) -> Any:
    """Its kernels stay as long as it lives."""
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def register(operator: Operator, key: str, kernel: Kernel) -> None:
    """Does nothing if the operator has a kernel of ours at this dispatch key already."""
    if (operator.name, key) in _registered:
        return
    overload = operator.overload
    below = dispatch_keys_below(key)
    parameters = schema_of(overload).arguments

    def call(keys: Any, *args: Any) -> Any:
        given = [*args, *(parameter.default_value for parameter in parameters[len(args) :])]
        arguments = {it.name: value for it, value in zip(parameters, given, strict=True)}
        return kernel(arguments, lambda it: overload.redispatch(keys & below, *it.values()))

    with _registering:
        if (operator.name, key) not in _registered:
            library("c10d").impl(operator.name, call, key, with_keyset=True)
            _registered.add((operator.name, key))


def group_of(arguments: Arguments) -> Any:
    return _TorchGroup.unbox(arguments["process_group"])


def is_ours(arguments: Arguments) -> bool:
    """Whether the call's group has allfold for its tensors, and these have data."""
    tensor = next(tensors_in(list(arguments.values())), None)
    device = torch.device("cpu") if tensor is None else tensor.device
    return device.type != "meta" and backend_of(group_of(arguments), device) is not None


def keep_lazy_signs() -> None:
    """For a conjugate or negative view, the dispatcher would hand us a copy, and the result would
    be lost, as these operators do not declare what they write. So we take the view itself."""
    for operator in OPERATORS:
        if not schema_of(operator.overload).is_mutable:
            for key in "Conjugate", "Negative":
                register(operator, key, _resolve_signs_for_others)


def _resolve_signs_for_others(arguments: Arguments, pass_on: Callable[[Arguments], Any]) -> Any:
    """Other backends get what torch gives them: copies of the tensors, but for nested lists."""

    def resolved(item: Any) -> Any:
        return item.resolve_conj().resolve_neg() if isinstance(item, Tensor) else item

    if not is_ours(arguments):
        arguments = {
            name: [resolved(item) for item in value] if type(value) is list else resolved(value)
            for name, value in arguments.items()
        }
    return pass_on(arguments)
