"""Work handles, streams and events."""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

from allfold import _callbacks, _errors, _native


class Work:
    """A queued call. It runs to its end, and keeps its arrays alive, even if this is dropped.

    ``await work`` is `wait` for asyncio.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Work) -> None:
        self._native = native

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the end, and raises the call's error. After `TimedOutError` or Ctrl-C, the
        call goes on."""
        self._native.wait(timeout)

    def is_done(self) -> bool:
        """Whether the call has ended, well or badly."""
        return self._native.is_done()

    @property
    def source(self) -> int | None:
        """The rank that a receive got its message from, once it has ended well."""
        return self._native.source

    @property
    def tag(self) -> int | None:
        """The tag of the message that a receive got, once it has ended well."""
        return self._native.tag

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio

        if not self.is_done():
            loop, ended = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                # The loop may have been closed since.
                with contextlib.suppress(RuntimeError):
                    loop.call_soon_threadsafe(ended.set)

            _callbacks.when_done(self._native, wake)
            with contextlib.closing(self._native.waiter()):
                yield from ended.wait().__await__()
        self.wait()

    def __repr__(self) -> str:
        return f"<allfold.Work {self._native.label}>"


def wait_any(works: Iterable[Work | None], timeout: float | None = None) -> int:
    """Waits until one of `works` has ended, and returns its index, or raises its error.

    If several have ended, it picks the one that was queued first. Replace that entry with a new
    `Work`, or with `None`, which is passed over. So is a receive whose sender has finished and left,
    unless there is nothing else."""
    entries = list(works)
    indices = [index for index, work in enumerate(entries) if work is not None]
    return indices[_native.wait_any(_native_works(entries), timeout)]


def wait_all(works: Iterable[Work | None], timeout: float | None = None) -> None:
    """Waits until all of `works` have ended, and raises the error of the first that has failed."""
    if natives := _native_works(works):
        _native.wait_all(natives, timeout)


def _native_works(works: Iterable[Work | None]) -> list[_native.Work]:
    natives = []
    for work in works:
        if isinstance(work, Work):
            natives.append(work._native)
        elif work is not None:
            raise TypeError(f"expected an allfold.Work, not {type(work).__name__}")
    return natives


class Event:
    """A point in a stream, from `Stream.record`. It is reached when all before it has ended."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.Event) -> None:
        self._native = native

    def query(self) -> bool:
        """Whether the event has been reached."""
        return self._native.query()

    def is_wait_owed(self) -> bool:
        """Whether nothing has yet been ordered after it, by `Stream.wait_event` or by a
        `synchronize` that saw it reached."""
        return self._native.is_wait_owed()

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for the event as `Stream.synchronize` does."""
        self._native.synchronize(timeout)

    def elapsed_since(self, start: "Event") -> float:
        """The seconds from `start` to this event. Both must have been reached, in that order."""
        return self._native.elapsed_since(_native_event(start))


def _native_event(event: object) -> _native.Event:
    if not isinstance(event, Event):
        kind = type(event)
        raise TypeError(f"expected an allfold.Event, not a {kind.__module__}.{kind.__name__}")
    return event._native


class Stream:
    """An ordered queue of calls, which may belong to different groups."""

    __slots__ = ("_native",)

    def __init__(self) -> None:
        self._native = _native.Stream(_errors.make)

    @classmethod
    def _of(cls, native: _native.Stream) -> "Stream":
        stream = cls.__new__(cls)
        stream._native = native
        return stream

    def record(self) -> Event:
        """Makes an event that is reached when everything queued so far has ended."""
        return Event(self._native.record())

    def wait_event(self, event: Event) -> None:
        """Makes everything that is queued from now on wait for `event`. Returns at once."""
        self._native.wait_event(_native_event(event))

    def synchronize(self, timeout: float | None = None) -> None:
        """Waits for everything queued so far, and raises the first error among it.

        After `timeout` seconds, by default ``ALLFOLD_SYNC_TIMEOUT`` (30), `TimedOutError` says
        which call is stuck on whom. The calls go on.
        """
        self._native.synchronize(timeout)
