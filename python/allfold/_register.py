"""The entry point through which torch finds the backend.

It runs during every ``import torch``, so it imports the backend only when a group is made.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from allfold._errors import InvalidError

if TYPE_CHECKING:
    from allfold._torch_internals import GroupRequest

was_asked_to_replace_gloo = False
"""From code, as ``ALLFOLD_REPLACE_GLOO`` does from outside."""


class Inner(NamedTuple):
    """A backend of torch's that moves the data of a backend "allfold_<name>"."""

    name: str
    devices: tuple[str, ...]
    """The types of device that it takes. It needs one of the first."""
    is_stream_ordered: bool


_BUILT_IN = [Inner("nccl", ("cuda",), True), Inner("gloo", ("cpu", "cuda"), False)]

WRAPPED: dict[str, Inner] = {}
"""By the name of the backend that wraps it."""


class _Thread(threading.local):
    request: "GroupRequest | None" = None
    """For the group that this thread is making. Torch may register us only in the middle of that."""


_thread = _Thread()


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "ALLFOLD"):
        return
    from allfold._torch_internals import coalesce_batches_of_subclasses, wrap_group_creation

    dist.Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu", "cuda"])
    for inner in _BUILT_IN:
        register_wrapper(inner)
    wrap_group_creation(_make_group)
    coalesce_batches_of_subclasses()


def register_wrapper(inner: Inner) -> str:
    import torch.distributed as dist

    name, create = f"allfold_{inner.name}", functools.partial(_create, inner=inner)
    devices = inner.devices[:1] if inner.is_stream_ordered else inner.devices
    devices = tuple(dict.fromkeys(["cpu"] * inner.is_stream_ordered + [*devices]))
    dist.Backend.register_backend(name, create, extended_api=True, devices=list(devices))
    WRAPPED[name] = inner
    return name


def is_making_group() -> bool:
    return _thread.request is not None


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise InvalidError(f'{variable}="{value}" is not valid: expected 0 or 1')
    return value == "1"


def _make_group(request: "GroupRequest", make_on: Callable[[str], None]) -> None:
    """For each group, whatever its backend."""
    import torch

    backend = request.backend
    if was_asked_to_replace_gloo or is_switched_on("ALLFOLD_REPLACE_GLOO"):
        from allfold.torch._gloo import replacement_for

        backend = replacement_for(backend)
    if backend in ("allfold", "allfold_gloo"):
        # Parts of torch take a backend that lists CUDA to mean that there is a GPU.
        devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
        torch.distributed.Backend.backend_capability[backend] = devices
    outer, _thread.request = _thread.request, request._replace(backend=backend)
    try:
        make_on(backend)
    finally:
        _thread.request = outer


def _create(options: Any, backend_options: object, inner: Inner | None = None) -> Any:
    from allfold.torch._routes import create

    return create(options, backend_options, _thread.request, inner)
