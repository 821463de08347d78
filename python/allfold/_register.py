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
    switch = os.environ.get("ALLFOLD_REPLACE_GLOO", "").strip()
    if switch not in ("", "0", "1"):
        raise InvalidError(f'ALLFOLD_REPLACE_GLOO="{switch}" is not valid: expected 0 or 1')
    if switch == "1":
        from allfold.torch._gloo import replace_gloo

        replace_gloo()


def _create(options: Any, backend_options: object) -> Any:
    from allfold.torch._routes import create

    # Torch tells a backend nothing of the others in the group, but its caller here knows them.
    config = sys._getframe(1).f_locals.get("backend_config")
    return create(
        options, backend_options, None if config is None else config.get_device_backend_map()
    )
