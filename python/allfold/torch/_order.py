"""Collectives that cannot take their number yet.

As on Gloo, collectives are numbered as they are made, and an async one returns at once. But two
things make further collectives from another thread: a sparse all-reduce, and the callbacks of a
DDP communication hook, such as PowerSGD's. If the program's next collective raced with those, each
rank would number them differently. So a group has a *line* while either is under way. An async
collective then joins the line, and a blocking one waits for it to clear.
"""

import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from torch._C._distributed_c10d import GradBucket

from allfold import _callbacks, _fork, _native

_T = TypeVar("_T")


@dataclass(eq=False)
class Place:
    """An entry in a line: a deferred call, or the callbacks of one run of a hook."""

    group: _native.Group
    owner: object
    """Stands for the code whose collectives come at this place. For a hook, it is the bucket."""
    start: Callable[[], None] | None = None
    holders: int = 1


# No line is empty, and each is changed under `_changed`.
LINES: dict[_native.Group, list[Place]] = {}
_changed = threading.Condition()


class _Thread(threading.local):
    place: Place | None = None


_thread = _Thread()


def is_held_up(group: _native.Group) -> bool:
    """Whether something must come before a collective that this thread makes now."""
    if group not in LINES:
        return False
    with _changed:
        return _position(group, _owner()) > 0


def await_turn(group: _native.Group, seconds: float | None = None) -> bool:
    """Returns false if the time runs out first."""
    if group not in LINES:
        return True
    owner = _owner()
    with _changed:
        return _changed.wait_for(lambda: _position(group, owner) == 0, seconds)


def defer(group: _native.Group, make_calls: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """Has another thread run `make_calls` when its turn comes. Later calls come after it."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def start() -> None:
        with acting_for(place):
            try:
                outcome.set_result(make_calls())
            except Exception as error:
                outcome.set_exception(error)

    place = Place(group, object(), start)
    with _changed:
        position = _position(group, _owner())
        LINES.setdefault(group, []).insert(position, place)
        if position == 0:
            _start(place)
    return outcome


def hold_for_callbacks(group: _native.Group) -> Place | None:
    """For a new future: in a hook, or one of its callbacks, keeps a place until `acting_for` ends."""
    place = _thread.place
    owner = _owner()
    if owner is None:
        return None
    with _changed:
        if place is None:
            line = LINES.setdefault(group, [])
            if (position := _position(group, owner)) == len(line):
                line.append(Place(group, owner, holders=0))
            place = line[position]
        place.holders += 1
    return place


@contextlib.contextmanager
def acting_for(place: Place | None) -> Iterator[None]:
    """This thread's collectives come at `place`, and afterwards it lets go of that."""
    outer, _thread.place = _thread.place, place
    try:
        yield
    finally:
        _thread.place = outer
        if place is not None:
            _let_go(place)


def _let_go(place: Place) -> None:
    with _changed:
        place.holders -= 1
        if place.holders > 0:
            return
        line = LINES[place.group]
        line.remove(place)
        if line:
            _start(line[0])
        else:
            del LINES[place.group]
        _changed.notify_all()


def _start(place: Place) -> None:
    if place.start is not None:
        _callbacks.soon(place.start)
        place.start = None


def _position(group: _native.Group, owner: object) -> int:
    line = LINES.get(group, [])
    return next((index for index, place in enumerate(line) if place.owner is owner), len(line))


def _owner() -> object:
    return _bucket_of_hook() if _thread.place is None else _thread.place.owner


def _bucket_of_hook() -> GradBucket | None:
    """If this thread is in a DDP communication hook. DDP insists on the parameter's name."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if "bucket" in code.co_varnames[: code.co_argcount]:
            bucket = frame.f_locals.get("bucket")
            if isinstance(bucket, GradBucket):
                return bucket
        frame = frame.f_back
    return None


def _start_afresh() -> None:
    global _changed
    _changed = threading.Condition()
    _fork.keep(LINES.copy())
    LINES.clear()


os.register_at_fork(after_in_child=_start_afresh)
