"""Runs a function on ranks that are forked from the test process, which has paid for the imports."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping

import allfold

_DEADLINE_SECONDS = 60
_FORK = multiprocessing.get_context("fork")


def fork_ranks(body: Callable[[int], None], size: int, ends: Mapping[int, int] = {}) -> None:
    """Fails unless each rank exits with 0, or with its entry in `ends`."""
    ranks = [_FORK.Process(target=body, args=(rank,)) for rank in range(size)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + _DEADLINE_SECONDS
    for process in ranks:
        process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():
            process.kill()
            process.join()
    assert [process.exitcode for process in ranks] == [ends.get(rank, 0) for rank in range(size)]


def on_array_ranks(
    size: int = 3, ends: Mapping[int, int] = {}
) -> Callable[[Callable[[allfold.Group], None]], Callable[[], None]]:
    """Turns a function of a group into a test."""

    def decorate(body: Callable[[allfold.Group], None]) -> Callable[[], None]:
        def test() -> None:
            job = uuid.uuid4().hex

            def rank_main(rank: int) -> None:
                group = allfold.Group(rank, size, job, timeout=30)
                body(group)

            fork_ranks(rank_main, size, ends)

        return test

    return decorate


class Flag:
    """Orders ranks without allfold. Make it before they are forked, and use it for one test."""

    def __init__(self) -> None:
        self._event = _FORK.Event()

    def set(self) -> None:
        self._event.set()

    def wait(self) -> None:
        assert self._event.wait(_DEADLINE_SECONDS)


def press_ctrl_c_once_blocked_in(function: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal_once_blocked_in(function, signal.SIGINT)


def signal_once_blocked_in(function: str, number: int) -> None:
    """Sends this process a signal once its main thread has stayed in a function for a while."""
    main = threading.get_ident()

    def press() -> None:
        looks = 0
        while looks < 5:
            stack = traceback.walk_stack(sys._current_frames()[main])
            is_there = any(frame.f_code.co_name == function for frame, _ in stack)
            looks = looks + 1 if is_there else 0
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    threading.Thread(target=press, daemon=True).start()
