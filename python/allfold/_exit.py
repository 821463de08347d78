"""Leaves the groups that are still open when the interpreter exits."""

import atexit
import os
import sys
import weakref
from typing import Protocol

from allfold import _callbacks
from allfold._errors import Error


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
