"""One group whose data an inner backend moves."""

import abc
import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from allfold import _native
from allfold._errors import Error, TimedOutError
from allfold.torch._environment import ENVIRONMENT
from allfold.torch._error_state import ErrorState
from allfold.torch._wrapping import forming, inner
from allfold.torch._wrapping.calls import Call, Launch
from allfold.torch._wrapping.handshake import Handshake
from allfold.torch._wrapping.monitor import Monitor

# How long the other ranks get to have a call refused that the inner backend has refused here.
_REFUSAL_SECONDS = 5.0
# How long an abort waits for a thread that is launching a call. The abort may be what releases it.
_LAUNCH_SECONDS = 1.0
_ABORT_SECONDS = 5.0
_SHUTDOWN_SECONDS = 30.0
_MOST_TAGS = 2**31 - 1

MONITOR: "Monitor[Wrapper]" = Monitor()


class Wrapper(abc.ABC):
    """Its calls are checked on a group of allfold's that has no other use, so that those on CPU
    tensors may come from another thread. The two groups share their verdict."""

    needs_batches = False
    """Whether sends and receives that must run together have to be coalesced."""

    def __init__(
        self,
        config: inner.Config,
        on_cpu: tuple[_native.Group, _native.Calls],
        error_state: ErrorState,
    ) -> None:
        self.config = config
        self._cpu_group, self._make_on_cpu = on_cpu[0], on_cpu[1].make
        name = f"{self._cpu_group.name}/{config.inner.name}"
        self.native = self._cpu_group.subgroup(error_state, name, range(self._cpu_group.size))
        self.checker = _native.Checker(self.native, ENVIRONMENT, config.device)
        self._describe = self.checker.describe
        # The inner backend must get the calls in the order of their numbers.
        self._launching = threading.RLock()
        self._suspended: Callable[[], None] | None = None
        self._sends = itertools.count()
        self._ending: threading.Thread | None = None
        self._ending_lock = threading.RLock()
        self._warn_at: float | None = None
        try:
            self._backend = forming.form(config, self.native, self.checker, self.report)
        except BaseException as cause:
            self.checker.share_verdict(self._cpu_group)
            self.native.leave(not isinstance(cause, Error))
            raise
        self._methods = inner.methods_of(self._backend, config)
        MONITOR.add(self)

    # What differs between the two kinds of backend

    @abc.abstractmethod
    def _collective(self, check: _native.Check, launch: Launch, result: list[Tensor]) -> Any: ...

    @abc.abstractmethod
    def _transfer(self, operator: str, message: Any, launch: Launch) -> Any: ...

    @abc.abstractmethod
    def open_calls(self) -> list[Call]: ...

    @abc.abstractmethod
    def drain(self, seconds: float | None) -> None:
        """Waits for the calls so far, except for receives that nothing has waited for."""

    def poll(self) -> bool:
        return False

    def collect_into(self, works: list[Any] | None) -> None:  # noqa: B027
        """Starts coalescing, and appends the handles to `works`. `None` ends it."""

    def _abandon_batch(self, reason: str) -> None:  # noqa: B027
        """Fails the group if it holds calls back for a batch, which may now never be launched."""

    def _before_abort(self) -> None:  # noqa: B027
        """On the thread that is about to abort the backend."""

    def _after_end(self) -> None:  # noqa: B027
        """On the thread that has aborted the backend, or shut it down."""

    # Making calls

    def make(
        self,
        method: _native.Method,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        watchers: _native.Watchers | None,
    ) -> Any:
        """As `_native.Calls.make`."""
        try:
            described = self._describe(method, args, kwargs, watchers)
            if described is None:
                return self._make_on_cpu(method, args, kwargs, watchers)
            if described is NotImplemented:
                return described
            (check, details), operator = described, method.operator
            launch = self._methods[operator], args, kwargs
            if check is None:
                return self._transfer(operator, details, launch)
            return self._collective(check, launch, details)
        except BaseException as cause:
            self._abandon_batch(f"had an error while it coalesced calls: {cause!r}")
            raise

    def takes(self, tensor: Tensor | None) -> bool:
        """Whether a call on this tensor, or on none, is the inner backend's."""
        return tensor is None or self.config.device in (None, tensor.device)

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        """For a thread of allfold's, whose questions to the driver would make a context on GPU 0."""
        device = self.config.device
        return torch.accelerator.device_index(None if device is None else device.index)

    def skip(self, name: str, cause: Exception) -> None:
        """Uses up a collective's sequence number."""
        with self._launching, contextlib.suppress(Error):
            self.native.refuse(name, cause)

    def barrier(self) -> None:
        """Of the hosts alone."""
        with self._launching:
            self.checker.check_health()
            self.native.barrier()

    def _post(self, call: Call, check: _native.Check) -> _native.Posted:
        """The caller holds `_launching`."""
        if self._suspended is not None:
            # This is a signal handler, and the call that it has interrupted comes first.
            self._suspended()
        call.check = check
        call.posted = posted = check.post()
        return posted

    def _launch_after(self, wait: Callable[[], None], launch: Callable[[], None]) -> None:
        """For a blocking call. Unless a signal handler does both first, it waits and launches."""

        def resume() -> None:
            wait()
            if self._suspended is resume:
                self._suspended = None
                launch()

        self._suspended = resume
        try:
            resume()
        except BaseException as cause:
            self._suspended = None
            self._abort_if_interrupted(cause)
            raise

    def _abort_if_interrupted(self, cause: BaseException) -> None:
        if not isinstance(cause, Exception):
            self.native.abort("it was interrupted in a blocking call")

    def _launch(self, call: Call, launch: Launch) -> Any:
        """Gives the inner backend a collective, and returns its handle, if any."""
        method, args, kwargs = launch
        assert call.posted is not None
        if not call.posted.begin_launch():
            return method(*args, **kwargs)
        options = kwargs.get("opts") or args[-1]
        own, options.timeout = options.timeout, inner.NO_TIMEOUT
        try:
            return method(*args, **kwargs)
        finally:
            options.timeout = own

    def _settle_refusal(self, call: Call, cause: Exception) -> NoReturn:
        """For a collective that the inner backend would not take, although its signature is posted. If
        all ranks get here, the group goes on. Otherwise the others are stuck in the call."""
        try:
            self.checker.check_health()
            assert call.posted is not None
            call.posted.wait()
            self.skip(call.name, cause)
            barrier = self.native.collective("barrier", self.native.stream)
            assert barrier is not None
            try:
                barrier.wait(_REFUSAL_SECONDS)
            except TimedOutError:
                self.native.abort(f"{self.config.inner.name} refused its {call.name}: {cause}")
                self.checker.check_health()
        except Error as verdict:
            raise verdict from None if isinstance(cause, Error) else cause
        raise cause

    def _shake_hands(self, is_send: bool, peer: int | None, tag: int, payload: Any) -> Handshake:
        number = next(self._sends) % _MOST_TAGS if is_send else 0
        return Handshake(self.native, is_send, (peer, tag), payload, number)

    # Failures

    def report(self, error: Exception) -> None:
        """Makes a verdict of an error of the inner backend's, unless a better one comes soon."""
        is_own = isinstance(error, (torch.AcceleratorError, TypeError, ValueError))
        self.checker.fail(f"had an error in {self.config.inner.name}: {error}", is_own)

    def fail_with(self, error: Exception) -> NoReturn:
        """Reports the error, and raises the verdict."""
        self.report(error)
        while True:
            try:
                self.checker.check_health()
            except Error as verdict:
                raise verdict from None if isinstance(error, Error) else error
            time.sleep(0.01)

    def error(self) -> Error | None:
        try:
            self.checker.check_health()
        except Error as error:
            return error.with_traceback(None)
        return None

    def notice_verdict(self) -> None:
        """If the group has failed: starts the abort, and ends the open calls."""
        self.checker.share_verdict(self._cpu_group)
        if not self.checker.has_verdict():
            return
        if self._start_ending(self._abort):
            self._warn_at = time.monotonic() + _ABORT_SECONDS
        self._fail_open_calls()
        if self._warn_at is not None and time.monotonic() >= self._warn_at:
            self._warn_if_stuck("abort", _ABORT_SECONDS)

    def _fail_open_calls(self) -> None:
        if calls := [call for call in self.open_calls() if not call.is_over]:
            error = self.error()
            for call in calls:
                call.finish(error)

    def _start_ending(self, end: Callable[[], None]) -> bool:
        """Only once, and on a thread of its own, since an abort or a shutdown may hang."""

        def run() -> None:
            try:
                with self.on_device():
                    end()
            except Exception as error:
                _warn(f"ending {self.config.inner.name} for group {self.native.name!r}: {error}")
            self._after_end()

        with self._ending_lock:
            if self._ending is not None:
                return False
            self._ending = threading.Thread(target=run, name="allfold-abort", daemon=True)
            try:
                self._ending.start()
            except RuntimeError:
                # Python starts no thread while it exits.
                run()
            return True

    def _abort(self) -> None:
        is_locked = self._launching.acquire(timeout=_LAUNCH_SECONDS)
        if is_locked:
            # Later launches see the verdict.
            self._launching.release()
        self._before_abort()
        inner.abort(self.config.inner, self._backend)

    def _warn_if_stuck(self, what: str, seconds: float) -> None:
        self._warn_at = None
        if self._ending is not None and self._ending.is_alive():
            cause = f", after: {self.error()}" if self.checker.has_verdict() else ""
            name = f'{self.config.inner.name} for group "{self.native.name}"'
            _warn(f"the {what} of {name} has not returned in {seconds:.0f} s{cause}")

    # Leaving

    def leave(self, is_crash: bool) -> None:
        """Calls that are still open fail, and so does the group if another rank may need them."""
        self.checker.share_verdict(self._cpu_group)
        is_orderly = not (self.checker.has_verdict() or self.open_calls())
        if is_orderly and not is_crash:
            with contextlib.suppress(Error):
                self.native.shutdown()
        self.native.leave(is_crash)
        is_orderly &= not (is_crash or self.checker.has_verdict())
        is_first = self._start_ending(self._backend.shutdown if is_orderly else self._abort)
        self._fail_open_calls()
        if self._ending is not None and self._ending.is_alive():
            seconds = _SHUTDOWN_SECONDS if is_orderly else _ABORT_SECONDS
            if is_first or self._warn_at is not None:
                self._ending.join(seconds)
                self._warn_if_stuck("shutdown" if is_orderly else "abort", seconds)
        MONITOR.remove(self)


def confirm(own: _native.Group, wrapper: Wrapper | None) -> None:
    """Waits for the calls of all this process's wrapped groups, and then for the ranks of one group.

    A rank that aborts may send garbage, on which its peers' calls end as if well. But it has a verdict
    by then, and so never enters this barrier.
    """
    for other in MONITOR.groups:
        try:
            other.drain(None)
        except Error:
            other.checker.share_verdict(own)
            raise
    if wrapper is None:
        own.barrier()
    else:
        wrapper.barrier()


def _warn(text: str) -> None:
    print(f"allfold: warning: {text}", file=sys.stderr)
