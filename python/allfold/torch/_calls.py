"""The async calls whose end the program has not seen.

The core frees a call's tensors when the call ends, so whether a careless second use conflicts
would depend on timing. Here a call stays *open*, and keeps its tensors borrowed, until the
program has seen it end: by a wait, a poll, a future, or one of those for a later call on its
group. A call whose handle is gone closes when it has ended.
"""

import concurrent.futures
import itertools
import math
import os
import threading
import time
from collections.abc import Callable

from allfold import _callbacks, _fork, _native
from allfold._errors import ConflictError, Error, TimedOutError
from allfold.torch import _errors, _order, _streams
from allfold.torch._staging import Staging
from allfold.torch._uses import Uses

_RECEIVE_GRACE_SECONDS = 1.0
_WRITTEN = (
    "a tensor was resized or written in place while {} was using it; wait for the call first.\n"
    "  Torch counts any in-place operation on any view of it as a write, even `unsqueeze_`. "
    "For a change of shape, use the form without the underscore."
)

# The open calls of all groups, oldest first. Threads share these without a lock, so each step on
# them is one operation of a built-in type.
OPEN: dict["Call", None] = {}
_dropped: dict["Call", None] = {}
_numbers = itertools.count()


class Call:
    """One async call of torch's. A coalesced one is several of the core's."""

    def __init__(
        self,
        group: _native.Group,
        kind: str,
        works: list[_native.Work],
        uses: Uses,
        staging: Staging,
    ) -> None:
        self.group, self.kind, self.works, self.uses = group, kind, works, uses
        self.number = next(_numbers)
        self.is_dropped = False
        self.was_written = False
        self.has_copies = bool(staging.copies)
        self._staging = staging
        self._copy_failure: Exception | None = None
        # A signal handler's call may come here while its own thread is copying.
        self._copying = threading.RLock()
        uses.note_versions()
        OPEN[self] = None
        if self.has_copies:
            self.when_done(self.finish)

    @property
    def label(self) -> str:
        return self.works[0].label

    def has_ended(self) -> bool:
        return self.works[-1].is_done()

    def when_done(self, callback: Callable[[], None]) -> None:
        _callbacks.when_done(self.works[-1], callback)

    def finish(self) -> None:
        """Waits until the program's tensors hold the result. `wait` reports errors."""
        try:
            self.works[-1].wait()
        except Error:
            return
        with self._copying:
            try:
                self._staging.copy_back()
            except Exception as failure:
                self._copy_failure = failure

    def wait(self, seconds: float | None = None) -> None:
        try:
            self.works[-1].wait(seconds)
        except TimedOutError:
            raise
        except Error:
            OPEN.pop(self, None)
            _dropped.pop(self, None)
            raise
        self.close()
        close_ended(self.group, before=self.number)
        if self._copy_failure is not None:
            raise self._copy_failure
        if self.was_written:
            raise _errors.make("Conflict", _WRITTEN.format(self.label), [])

    def close(self) -> None:
        """For a call that has ended."""
        if self.has_copies:
            self.finish()
        # Only the thread that closes it may look, and must look first: once it is closed, the
        # program is free to write.
        was_written = self.uses.was_written()
        if OPEN.pop(self, True) is None:
            self.was_written = was_written
        _dropped.pop(self, None)

    def drop(self) -> None:
        self.is_dropped = True
        # Added first, so that a thread which closes the call meanwhile cannot leave it behind.
        _dropped[self] = None
        if self not in OPEN:
            _dropped.pop(self, None)


class Deferred:
    """Stands for an async collective that had to wait in its group's queue (see `_order`)."""

    def __init__(
        self,
        group: _native.Group,
        kind: str,
        make: Callable[[], Call | None],
        stream: _streams.Stream,
    ) -> None:
        """`make` runs on `stream`, and returns `None` if it has waited for the collective."""

        def make_on_stream() -> Call | None:
            with _streams.using(stream):
                return make()

        self.group, self.kind = group, kind
        self._made = _order.defer(group, make_on_stream)

    def _call(self) -> Call | None:
        """Waits until it has been made."""
        return None if self._made.exception() else self._made.result()

    def has_ended(self) -> bool:
        return self._made.done() and ((call := self._call()) is None or call.has_ended())

    def when_done(self, callback: Callable[[], None]) -> None:
        def pass_on(_: object) -> None:
            if (call := self._call()) is None:
                _callbacks.soon(callback)
            else:
                call.when_done(callback)

        self._made.add_done_callback(pass_on)

    def finish(self) -> None:
        if (call := self._call()) is not None:
            call.finish()

    def wait(self, seconds: float | None = None) -> None:
        started = time.monotonic()
        if not concurrent.futures.wait([self._made], seconds).done:
            message = f'{self.kind} on group "{self.group.name}" has not ended after {seconds:g} s'
            raise _errors.make("TimedOut", message, [])
        if (call := self._made.result()) is not None:
            call.wait(seconds and max(0, seconds - (time.monotonic() - started)))

    def drop(self) -> None:
        self._made.add_done_callback(_drop_once_made)


def _drop_once_made(made: concurrent.futures.Future[Call | None]) -> None:
    if not made.exception() and (call := made.result()) is not None:
        call.drop()


def resolve_conflicts(group: _native.Group, uses: Uses, is_staged: bool) -> None:
    """Raises if a new call conflicts with an open one of another group.

    One group's calls run in order anyway. Their staging copies do not, so this waits for them.
    """
    _close_dropped()
    for call in list(OPEN):
        if call.group is group:
            if (is_staged or call.has_copies) and _must_come_first(call, uses):
                call.finish()
        elif call.uses.conflicts_with(uses):
            if not (call.is_dropped and call.has_ended()):
                raise ConflictError(f"a tensor is borrowed by {call.label}; wait for that first")
            call.close()


def _must_come_first(call: Call, uses: Uses) -> bool:
    # A send or a receive may itself need the new call, so a guess about wrappers could deadlock.
    if call.kind in ("send", "recv"):
        return call.uses.conflicts_with(uses)
    return call.uses.may_conflict_with(uses)


def close_ended(group: _native.Group, before: int | None = None) -> None:
    for call in list(OPEN):
        if before is not None and call.number >= before:
            return
        if call.group is group and call.has_ended():
            call.close()


def await_all_but_unmatched_receives(group: _native.Group, seconds: float | None) -> bool:
    """Waits for a group's open calls before leaving, but only briefly for an unmatched receive.

    Returns true if there is no such receive. The other calls get `seconds`, or else until their own
    deadlines, as a peer may be late and yet need them.
    """
    started = time.monotonic()

    def left_of(limit: float | None) -> float | None:
        return limit and max(0, limit - (time.monotonic() - started))

    _order.await_turn(group, seconds)
    calls = [call for call in list(OPEN) if call.group is group]
    for call in calls:
        if call.kind != "recv":
            call.works[-1].wait(left_of(seconds))
    # Waiting for a receive whose sender has left would fail the group, and polling does not.
    while not all(call.works[-1].is_done() for call in calls):
        if not left_of(min(_RECEIVE_GRACE_SECONDS, seconds or math.inf)):
            return False
        time.sleep(0.001)
    return True


def _close_dropped() -> None:
    for call in list(_dropped):
        if call.has_ended():
            call.close()


def _reset_after_fork() -> None:
    _fork.keep(OPEN.copy())
    OPEN.clear()
    _dropped.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
