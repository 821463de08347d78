"""The entry point through which torch finds the backend.

It runs during every ``import torch``, so it imports the backend only when a group is made.
"""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from allfold._errors import InvalidError

if TYPE_CHECKING:
    from allfold._torch_internals import GroupRequest

was_asked_to_replace_gloo = False
"""From code, as ``ALLFOLD_REPLACE_GLOO`` does from outside."""


class _Thread(threading.local):
    request: "GroupRequest | None" = None
    """For the group that this thread is making. Torch may register us only in the middle of that."""


_thread = _Thread()


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "ALLFOLD"):
        return
    from allfold._torch_internals import wrap_group_creation

    dist.Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu", "cuda"])
    wrap_group_creation(_make_group)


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
    if backend == "allfold":
        # Parts of torch take a backend that lists CUDA to mean that there is a GPU.
        devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
        torch.distributed.Backend.backend_capability["allfold"] = devices
    outer, _thread.request = _thread.request, request._replace(backend=backend)
    try:
        make_on(backend)
    finally:
        _thread.request = outer


def _create(options: Any, backend_options: object) -> Any:
    from allfold.torch._routes import create

    return create(options, backend_options, _thread.request)
