"""Keeps a group's collectives in the same order on every rank when other threads make some.

As on Gloo, collectives are numbered as they are made, and an async one returns at once. But two
things make further collectives from another thread: a sparse all-reduce, and the callbacks of a
DDP communication hook, such as PowerSGD's. If the program's next collective raced with those, each
rank would number them differently. So while either is under way, the group has a queue. An async
collective is then appended to the queue, and a blocking one waits for its turn.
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
class Entry:
    """An entry in a queue: a deferred call, or the callbacks of one run of a hook."""

    group: _native.Group
    owner: object
    """Identifies the code whose collectives belong to this entry. For a hook, it is the bucket."""
    start: Callable[[], None] | None = None
    holders: int = 1


# No queue is empty, and each is changed under `_changed`.
QUEUES: dict[_native.Group, list[Entry]] = {}
_changed = threading.Condition()


class _Thread(threading.local):
    entry: Entry | None = None


_thread = _Thread()


def must_wait(group: _native.Group) -> bool:
    """Whether something must come before a collective that this thread makes now."""
    if group not in QUEUES:
        return False
    with _changed:
        return _position(group, _owner()) > 0


def await_turn(group: _native.Group, seconds: float | None = None) -> bool:
    """Returns false if the time runs out first."""
    if group not in QUEUES:
        return True
    owner = _owner()
    with _changed:
        return _changed.wait_for(lambda: _position(group, owner) == 0, seconds)


def defer(group: _native.Group, make_calls: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    """Has another thread run `make_calls` when its turn comes. Later calls come after it."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def start() -> None:
        with running_in(entry):
            try:
                outcome.set_result(make_calls())
            except Exception as error:
                outcome.set_exception(error)

    entry = Entry(group, object(), start)
    with _changed:
        position = _position(group, _owner())
        QUEUES.setdefault(group, []).insert(position, entry)
        if position == 0:
            _start(entry)
    return outcome


def reserve_for_callbacks(group: _native.Group) -> Entry | None:
    """Reserves an entry for the collectives that a new future's callbacks may make.

    It does so only in a hook or one of its callbacks. The entry stays until `running_in` ends.
    """
    entry = _thread.entry
    owner = _owner()
    if owner is None:
        return None
    with _changed:
        if entry is None:
            queue = QUEUES.setdefault(group, [])
            if (position := _position(group, owner)) == len(queue):
                queue.append(Entry(group, owner, holders=0))
            entry = queue[position]
        entry.holders += 1
    return entry


@contextlib.contextmanager
def running_in(entry: Entry | None) -> Iterator[None]:
    """Orders this thread's collectives at `entry`'s position, and releases `entry` afterwards."""
    outer, _thread.entry = _thread.entry, entry
    try:
        yield
    finally:
        _thread.entry = outer
        if entry is not None:
            _release(entry)


def _release(entry: Entry) -> None:
    with _changed:
        entry.holders -= 1
        if entry.holders > 0:
            return
        queue = QUEUES[entry.group]
        queue.remove(entry)
        if queue:
            _start(queue[0])
        else:
            del QUEUES[entry.group]
        _changed.notify_all()


def _start(entry: Entry) -> None:
    if entry.start is not None:
        _callbacks.soon(entry.start)
        entry.start = None


def _position(group: _native.Group, owner: object) -> int:
    queue = QUEUES.get(group, [])
    return next((index for index, entry in enumerate(queue) if entry.owner is owner), len(queue))


def _owner() -> object:
    return _bucket_of_hook() if _thread.entry is None else _thread.entry.owner


def _bucket_of_hook() -> GradBucket | None:
    """The bucket, if this thread is in a DDP communication hook. DDP fixes the parameter's name."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if "bucket" in code.co_varnames[: code.co_argcount]:
            bucket = frame.f_locals.get("bucket")
            if isinstance(bucket, GradBucket):
                return bucket
        frame = frame.f_back
    return None


def _reset_after_fork() -> None:
    global _changed
    _changed = threading.Condition()
    _fork.keep(QUEUES.copy())
    QUEUES.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
