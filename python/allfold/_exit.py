"""Leaves the groups that are still open when the interpreter exits, and detects a failing exit."""

import atexit
import os
import sys
import weakref
from typing import Protocol

from allfold import _callbacks
from allfold._errors import Error

FAILING_SECONDS = 0.5
"""How long a failing program's queued calls still get. It may be one that handles its exception."""


def is_failing() -> bool:
    """Whether this thread is on its way out with an exception, as in a ``finally`` block.

    Its unfinished calls may then never be matched, and another error would hide the first.
    """
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, (GeneratorExit, StopIteration))


class Open(Protocol):
    def _close_at_exit(self, is_crash: bool) -> None:
        """After a crash, peers should hear of it at once, so queued calls are not waited for."""


# A dictionary for its order: all ranks then leave their groups in the same one.
_open: weakref.WeakKeyDictionary[Open, None] = weakref.WeakKeyDictionary()


def close_at_exit(group: Open) -> None:
    _open[group] = None


def _close_all() -> None:
    is_crash = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for group in reversed(list(_open)):
        try:
            group._close_at_exit(is_crash)
        except Error as error:
            print(f"allfold: warning: at exit: {error}", file=sys.stderr)
    _callbacks.stop()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_open.clear)
