"""Runs Python code when work has ended, on threads that all groups share.

A callback may block, even on something that another callback has to do. So one thread is always
free, and another starts when it is taken.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from allfold import _native

_MOST_IDLE_THREADS = 3
# A new thread lets the old ones go first, or a burst of short callbacks would start one each.
_START_DELAY_SECONDS = 0.001

# A forked child never frees its parent's callbacks. Freeing a CUDA tensor or future may call the
# driver, which ends a child.
_inherited: list["_Pool"] = []


class _Pool:
    def __init__(self) -> None:
        self._inbox = _native.Inbox()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._idle = 0

    def callback(self, function: Callable[[], None]) -> _native.Callback:
        if not self._threads:
            self._keep_one_idle()
        return self._inbox.callback(function)

    def stop(self, seconds: float) -> None:
        self._inbox.close()
        deadline = time.monotonic() + seconds
        while (threads := list(self._threads)) and time.monotonic() < deadline:
            threads[0].join(deadline - time.monotonic())

    def _keep_one_idle(self) -> None:
        # Python refuses to start a thread while it exits.
        with self._lock, contextlib.suppress(RuntimeError):
            if self._idle == 0:
                thread = threading.Thread(target=self._serve, name="allfold-callback", daemon=True)
                thread.start()
                self._threads.add(thread)
                self._idle += 1

    def _serve(self) -> None:
        time.sleep(_START_DELAY_SECONDS)
        try:
            while self._run_next():
                pass
        finally:
            with self._lock:
                self._threads.discard(threading.current_thread())

    def _run_next(self) -> bool:
        """Returns whether this thread is still needed."""
        if (function := self._inbox.take()) is None:
            return False
        with self._lock:
            self._idle -= 1
        self._keep_one_idle()
        function()
        with self._lock:
            is_needed = self._idle < _MOST_IDLE_THREADS
            self._idle += is_needed
        return is_needed


_pool = _Pool()


def when_done(work: _native.Work | _native.Call, function: Callable[[], None]) -> _native.Callback:
    work.post_when_done(callback := _pool.callback(function))
    return callback


def soon(function: Callable[[], None]) -> None:
    _pool.callback(function).post()


def stop() -> None:
    """Lets the callbacks that are due run. One that ran during Python's exit would abort it."""
    _pool.stop(seconds=30)


def _reset_after_fork() -> None:
    global _pool
    _inherited.append(_pool)
    _pool = _Pool()


os.register_at_fork(after_in_child=_reset_after_fork)
