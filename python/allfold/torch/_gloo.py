"""``ALLFOLD_REPLACE_GLOO=1``: groups that ask for Gloo get allfold, and keep Gloo's name."""

import functools
import inspect
import os
import warnings
from typing import Any

import torch
from torch.distributed import distributed_c10d

from allfold._register import is_switched_on
from allfold.torch import _errors
from allfold.torch._versions import HAS_SOUND_BACKENDS

_PAIRS = {"cpu:gloo": "cpu:allfold", "cuda:gloo": "cuda:allfold"}


def replace_gloo() -> None:
    """Older versions of torch do not look Gloo up in their registry, but all make each group
    through this one function."""
    make_group = distributed_c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make_group_without_gloo(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = call.arguments["backend"]
        replacement = _replacement(asked)
        if replacement is None:
            return make_group(*args, **kwargs)
        _refuse_less_protection()
        call.arguments["backend"] = distributed_c10d.Backend(replacement)
        group, store = make_group(*call.args, **call.kwargs)
        groups: Any = distributed_c10d._world.pg_map
        if group in groups:
            groups[group] = asked, store
        return group, store

    distributed_c10d._new_process_group_helper = make_group_without_gloo


def _refuse_less_protection() -> None:
    """Gloo's TLS encrypts, and admits only the holders of a certificate, whatever torch's store
    says. (The core reads Gloo's choice of interfaces itself.)"""
    if os.environ.get("GLOO_DEVICE_TRANSPORT") != "TCP_TLS":
        return
    if not (is_switched_on("ALLFOLD_TLS") and os.environ.get("ALLFOLD_SECRET", "").strip()):
        message = (
            "GLOO_DEVICE_TRANSPORT=TCP_TLS asks for TLS with certificates, which allfold does not "
            "read. For traffic that is encrypted and authenticated, set ALLFOLD_TLS=1 and the same "
            "ALLFOLD_SECRET on every rank; or unset ALLFOLD_REPLACE_GLOO to keep Gloo"
        )
        raise _errors.make("Invalid", message, [])


def _replacement(backend: str) -> str | None:
    if backend == "gloo" or backend == "undefined" and not torch.accelerator.is_available():
        return "allfold"
    pairs = backend.lower().split(",")
    replaced = [_PAIRS.get(pair, pair) for pair in pairs]
    if replaced == pairs:
        return None
    if not HAS_SOUND_BACKENDS and any(pair not in _PAIRS.values() for pair in replaced):
        message = f"ALLFOLD_REPLACE_GLOO leaves {backend!r} as it is: that needs torch 2.16"
        warnings.warn(message, stacklevel=1)
        return None
    return ",".join(replaced)
