"""Stands in for Gloo, on request: groups that ask for it get allfold, and keep Gloo's name."""

import functools
import os
import sys
import warnings

import torch
import torch.distributed as dist

from allfold._register import is_switched_on
from allfold.torch import _errors
from allfold.torch._versions import HAS_SOUND_BACKENDS

_PAIRS = {"cpu:gloo": "cpu:allfold", "cuda:gloo": "cuda:allfold"}


def replacement_for(backend: str) -> str:
    """The backend string with allfold in Gloo's place."""
    if (replacement := _replacement(backend)) is None:
        return backend
    _refuse_less_protection()
    _announce()
    return dist.Backend(replacement)


@functools.cache
def _announce() -> None:
    """Once a job, where the launcher says which process is its first."""
    rank = str(dist.get_rank()) if dist.is_initialized() else os.environ.get("RANK", "0")
    if rank == "0":
        print("allfold: Gloo is replaced: groups that ask for it get allfold", file=sys.stderr)


def _refuse_less_protection() -> None:
    """Gloo's TLS encrypts, and admits only the holders of a certificate, whatever torch's store
    says. (The core reads Gloo's choice of interfaces itself.)"""
    if os.environ.get("GLOO_DEVICE_TRANSPORT") != "TCP_TLS":
        return
    if not (is_switched_on("ALLFOLD_TLS") and os.environ.get("ALLFOLD_SECRET", "").strip()):
        message = (
            "GLOO_DEVICE_TRANSPORT=TCP_TLS asks for TLS with certificates, which allfold does not "
            "read. For traffic that is encrypted and authenticated, set ALLFOLD_TLS=1 and the same "
            "ALLFOLD_SECRET on every rank; or do not replace Gloo"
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
        message = f"allfold leaves Gloo in {backend!r}: replacing it there needs torch 2.16"
        warnings.warn(message, stacklevel=1)
        return None
    return ",".join(replaced)
