"""Collective communication between the processes of a job: fast, checked, and never hung.

This module works on arrays, and needs no torch. The torch backend needs no import at all:
``init_process_group("allfold")``.
"""

from allfold._errors import (
    AbortedError,
    ConflictError,
    DeadError,
    DeviceError,
    Error,
    InvalidError,
    LateError,
    MismatchError,
    TimedOutError,
    UnreachableError,
    VerdictError,
)
from allfold._group import Group
from allfold._native import VERSION as _VERSION
from allfold._stream import Event, Stream, Work

__version__ = _VERSION

__all__ = [
    "AbortedError",
    "ConflictError",
    "DeadError",
    "DeviceError",
    "Error",
    "Event",
    "Group",
    "InvalidError",
    "LateError",
    "MismatchError",
    "Stream",
    "TimedOutError",
    "UnreachableError",
    "VerdictError",
    "Work",
]
