"""Asks torch whether it has allfold's backend, for `allfold doctor`.

It runs as `python -c`, also in a Python that lacks torch or allfold. Each finding is printed as
soon as it is known, so that a crash loses only the later ones.
"""

from __future__ import annotations

import json
import os
import platform
import signal
import sys
from importlib import import_module, metadata, util

# torch may print too. `torch.rs` looks for this.
PREFIX = "allfold-doctor: "
TIME_LIMIT_S = 120


def report(name: str, text: str, *, is_failure: bool = False) -> None:
    finding = {"name": name, "outcome": {"Err" if is_failure else "Ok": text}}
    print(f"\n{PREFIX}{json.dumps(finding)}", flush=True)


def describe(error: BaseException) -> str:
    """The first line of an exception, and of each of its causes."""
    line = str(error).strip().partition("\n")[0]
    text = f"{type(error).__name__}: {line}"
    return f"{text}\ncaused by {describe(error.__cause__)}" if error.__cause__ else text


def find_package() -> bool:
    """Reports this Python, and returns whether it has allfold's package."""
    python = f"{platform.python_version()} at {sys.executable}"
    if util.find_spec("allfold") is None:
        report("Python", f"{python}, without the allfold package")
        return False
    try:
        version = import_module("allfold").__version__
    except Exception as error:
        why = f"{python} cannot import allfold: {describe(error)}"
        report("Python", why, is_failure=True)
    else:
        report("Python", f"{python}, with allfold {version}")
    return True


def has_entry_point() -> bool:
    entries = (entry for package in metadata.distributions() for entry in package.entry_points)
    return any((entry.group, entry.name) == ("torch.backends", "allfold") for entry in entries)


def why_unregistered() -> str | None:
    if not has_entry_point():
        return "the allfold package has no entry point for torch: install it with pip"
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "TORCH_DEVICE_BACKEND_AUTOLOAD turns off torch's loading of backends"
    return None


def try_backend() -> tuple[bool, str]:
    """Forms a group of one, as a program would. Returns whether that worked, and what to say."""
    dist = import_module("torch.distributed")
    if not dist.is_available():
        return False, "not registered: this torch was built without torch.distributed"
    is_autoloaded = hasattr(dist.Backend, "ALLFOLD")
    try:
        dist.init_process_group("allfold", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
    except Exception as error:
        if hasattr(dist.Backend, "ALLFOLD"):
            return False, f"registered, but no group forms: {describe(error)}"
        return False, f"not registered: {why_unregistered() or describe(error)}"
    when = "by `import torch`" if is_autoloaded else "only once a program names it"
    return True, f"registered {when}, and a group of one forms"


def main() -> None:
    signal.alarm(TIME_LIMIT_S)
    # A folder named torch or allfold in the working directory is not the installed package.
    sys.path[:] = filter(None, sys.path)
    has_package = find_package()
    if util.find_spec("torch") is None:
        report("torch", "not installed")
        report("backend", "not registered: torch is not installed")
        return
    try:
        version = import_module("torch").__version__
    except Exception as error:
        report("torch", f"`import torch` raises {describe(error)}", is_failure=has_package)
        report("backend", "not registered: torch cannot be imported")
        return
    report("torch", version)
    if not has_package:
        report("backend", "not registered: this Python lacks the allfold package")
        return
    works, text = try_backend()
    report("backend", text, is_failure=not works)


main()
