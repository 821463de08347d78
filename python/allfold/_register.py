"""The entry point through which torch finds the backend.

It runs during every ``import torch``, so it imports the backend only when a group is made.
"""

import os
import sys
from typing import Any

from allfold._errors import InvalidError


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or hasattr(dist.Backend, "ALLFOLD"):
        return
    dist.Backend.register_backend("allfold", _create, extended_api=True, devices=["cpu", "cuda"])
    if is_switched_on("ALLFOLD_REPLACE_GLOO"):
        from allfold.torch._gloo import replace_gloo

        replace_gloo()


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip()
    if value not in ("", "0", "1"):
        raise InvalidError(f'{variable}="{value}" is not valid: expected 0 or 1')
    return value == "1"


def _create(options: Any, backend_options: object) -> Any:
    from allfold.torch._routes import create

    # Torch tells a backend nothing of the others in the group, nor in older versions the group's
    # description. But its caller here knows them.
    caller = sys._getframe(1).f_locals
    config = caller.get("backend_config")
    backends = None if config is None else config.get_device_backend_map()
    description = getattr(options, "group_desc", caller.get("group_desc", ""))
    return create(options, backend_options, backends, description)
