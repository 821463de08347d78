"""Torch futures for calls."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch.futures import Future

from allfold import _callbacks, _native, _torch_internals
from allfold.torch import _streams

_T = TypeVar("_T")

_CAN_FAIL = _torch_internals.can_futures_fail()


@_torch_internals.untraced
class CallFuture(Future[_T], Generic[_T]):
    """A callback thread completes it. But a thread that waits for it does that itself, unless it has
    callbacks, which may block: a hand-over between threads takes longer than a small call."""

    _call: _native.Call | None = None
    """Until it has been completed."""
    _callback: _native.Callback | None = None
    _has_callbacks = False

    def follow(self, call: _native.Call, complete: Callable[["CallFuture[_T]"], None]) -> None:
        """`complete` gets this future once, when the call has ended."""
        self._call, self._complete, self._once = call, complete, threading.Lock()
        if call.has_ended():
            self._complete_once()
        else:
            self._callback = _callbacks.when_done(call, self._complete_once)

    def _complete_once(self) -> None:
        if self._once.acquire(blocking=False):
            try:
                self._complete(self)
            except BaseException as interrupt:
                # Otherwise the next wait would never end.
                if not self.done():
                    self.set_exception(RuntimeError(f"interrupted by {interrupt!r}"))  # type: ignore[arg-type]
                raise
            finally:
                self._call = None
                del self._complete

    def wait_for_call(self) -> None:
        """Unlike torch's own wait, it runs signal handlers. It raises nothing else."""
        if (call := self._call) is None:
            return
        if self._has_callbacks or self._callback is None:
            call.finish()
            return
        try:
            self._callback.cancel()
            call.finish()
            self._complete_once()
        except BaseException:
            self._callback = _callbacks.when_done(call, self._complete_once)
            raise

    def wait(self) -> _T:
        self.wait_for_call()
        return super().wait()

    def then(self, callback: Callable[[Future[_T]], Any]) -> Future[Any]:
        self._has_callbacks = True
        return super().then(callback)

    def add_done_callback(self, callback: Callable[[Future[_T]], None]) -> None:
        self._has_callbacks = True
        super().add_done_callback(callback)


def future_of(
    call: _native.Call | None,
    result: _T,
    stream: _streams.Stream,
    on_failure: Callable[[], None] | None = None,
) -> CallFuture[_T]:
    """Once it is complete, the program has seen the call end. Its callbacks come after `stream`."""
    # Told of the device, torch orders streams after what the callbacks queue on it.
    future: CallFuture[_T] = CallFuture(devices=None if stream is None else [stream.device])
    if call is None:
        with _streams.using(stream):
            future.set_result(result)
        return future
    # We can't see a wait for a future, so a send or a receive counts as waited for from now on.
    waiter = call.waiter()
    hook_run = None if waiter else call.reserve_for_callbacks()

    def complete(future: CallFuture[_T]) -> None:
        with hook_run or _streams.NO_CONTEXT, _streams.using(stream):
            try:
                call.wait()
            except Exception as error:
                try:
                    if on_failure is not None:
                        on_failure()
                finally:
                    future.set_exception(error)  # type: ignore[arg-type]
            else:
                future.set_result(result)
        if waiter is not None:
            waiter.close()

    future.follow(call, complete)
    return future


def for_torch(future: CallFuture[_T]) -> Future[_T]:
    """What C++ may be given. Where futures can't hold an error, one from `then` can."""
    return future if _CAN_FAIL else future.then(Future.wait)


def future_of_outcome(call: _native.Call | None) -> CallFuture[int]:
    """For `get_future_result`. Torch's flight recorder asks for it, so unlike the other future it
    does not count as a wait, nor as the program's seeing the call end."""
    outcomes = _torch_internals.c10d.WorkResult
    future: CallFuture[int] = CallFuture()
    if call is None:
        future.set_result(int(outcomes.SUCCESS))
        return future

    def complete(future: CallFuture[int]) -> None:
        by_kind = {None: outcomes.SUCCESS, "Late": outcomes.TIMEOUT}
        future.set_result(int(by_kind.get(call.finish(), outcomes.COMM_ERROR)))

    future.follow(call, complete)
    return future
