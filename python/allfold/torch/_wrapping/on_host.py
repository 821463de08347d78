"""A wrapped group whose inner backend, like Gloo, holds the host in `wait`.

Such a backend may end the process when the ranks' calls differ, so it gets a call only once the
signatures have matched. Nothing can interrupt its `wait`, so other threads do that.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from allfold import _callbacks, _native
from allfold._errors import Error
from allfold._torch_internals import untraced
from allfold.torch import _futures, _streams
from allfold.torch._operators import tensors_in
from allfold.torch._work import seconds
from allfold.torch._wrapping.calls import Call, CallWork, Launch
from allfold.torch._wrapping.handshake import Handshake
from allfold.torch._wrapping.wrapper import Wrapper

Context = contextlib.AbstractContextManager[None]


class HostCall(Call):
    waiter: _native.Waiter | None = None
    """Keeps the clock of a send or a receive running, for a future."""

    def wait(self, limit: float | None = None) -> None:
        """Raises the call's error."""
        if not self.is_over:
            started = time.monotonic()
            # The core then knows that a thread is blocked, and on whom.
            if self.handshake is not None:
                self.handshake.work.wait(limit)
            elif self.posted is not None:
                self.posted.wait(limit)
            self.when_over((is_over := threading.Event()).set)
            if not is_over.wait(limit and max(0, started + limit - time.monotonic())):
                raise self.timed_out(limit or 0)
        self.raise_error()


@untraced
class HostWork(CallWork):
    call: HostCall
    _future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.call.wait(seconds(timeout))
        return True

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            call, result, stream = self.call, self.tensors, _streams.side_stream(self.tensors)
            future = _futures.CallFuture[list[Tensor]](
                devices=None if stream is None else [stream.device]
            )

            def complete() -> None:
                with _streams.using(stream):
                    if call.error is None:
                        future.set_result(result)
                    else:
                        future.set_exception(call.error)  # type: ignore[arg-type]

            if call.handshake is not None:
                call.waiter = call.handshake.work.waiter()
            call.when_over(lambda: _callbacks.soon(complete))
            self._future = _futures.for_torch(future)
        return self._future


@untraced
class HostWrapper(Wrapper):
    def __init__(self, *args: Any) -> None:
        self._open: dict[HostCall, None] = {}
        self._last: HostCall | None = None
        """The latest collective that went to the worker, which runs them in order."""
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._collected: list[Any] | None = None
        super().__init__(*args)

    def _collective(self, check: _native.Check, launch: Launch, result: list[Tensor]) -> Any:
        call = HostCall()
        with self._launching:
            posted, earlier = self._post(call, check), self._last
            if check.is_async:
                self._hand_over(call, self._run, _copied(launch), _context_of(launch))
                return self._work(call, result)

            def wait() -> None:
                posted.wait()
                if earlier is not None:
                    earlier.wait()

            if posted.has_matched() and (earlier is None or earlier.is_over):
                self._launch_here(call, launch)
            else:
                self._launch_after(wait, lambda: self._launch_here(call, launch))
        try:
            call.wait()
        except BaseException as cause:
            self._abort_if_interrupted(cause)
            raise
        return None

    def _launch_here(self, call: HostCall, launch: Launch) -> None:
        assert call.posted is not None
        call.posted.reach()
        try:
            work = self._launch(call, launch)
        except Exception as cause:
            call.posted.end()
            self._settle_refusal(call, cause)
        if work is None or work.is_completed():
            try:
                self._follow(call, work)
            except Exception as error:
                self.fail_with(error)
        else:
            self._hand_over(call, self._follow, work, _context_of(launch))

    def _hand_over(
        self, call: HostCall, job: Callable[[HostCall, Any], None], argument: Any, context: Context
    ) -> None:
        self._open[call], self._last = None, call
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="allfold-inner", daemon=True)
            self._worker.start()
        self._jobs.put(functools.partial(self._do, job, call, argument, context))

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            del job

    def _do(
        self, job: Callable[[HostCall, Any], None], call: HostCall, argument: Any, context: Context
    ) -> None:
        """After an error it returns only with the verdict, so that no later call is launched."""
        try:
            with context:
                job(call, argument)
        except Exception as error:
            try:
                self.fail_with(error)
            except Error as verdict:
                self._finish(call, verdict.with_traceback(None))

    def _run(self, call: HostCall, launch: Launch) -> None:
        assert call.posted is not None
        call.posted.wait()
        call.posted.reach()
        self._follow(call, self._launch(call, launch))

    def _follow(self, call: HostCall, work: Any) -> None:
        assert call.posted is not None
        if work is not None:
            work.wait()
        if (stream := _thread.stream) is not None:
            stream.synchronize()
        self._finish(call, None if call.posted.end() else self.error())

    def _finish(self, call: HostCall, error: Error | None) -> None:
        self._open.pop(call, None)
        call.finish(error)

    def _transfer(self, operator: str, message: Any, launch: Launch) -> HostWork:
        """Each message gets a tag of its own, so the order in which threads launch them is free."""
        (tensor, peer, tag, payload), is_send = message, operator == "send"
        call = HostCall()
        call.handshake = handshake = self._shake_hands(is_send, peer, tag, payload)
        self._open[call] = None

        def move(call: HostCall, handshake: Handshake) -> None:
            try:
                peer = handshake.complete(self.checker)
            except Error as error:
                return self._finish(call, error.with_traceback(None))
            call.posted = self.checker.open_transfer(is_send, peer, False)
            call.posted.reach()
            method = self._methods["send" if is_send else "recv_"]
            self._follow(call, method([tensor], peer, handshake.number))

        job = functools.partial(self._do, move, call, handshake, _context_of(launch))
        _callbacks.when_done(handshake.work, job)
        return self._work(call, [tensor])

    def _work(self, call: HostCall, result: list[Tensor]) -> HostWork:
        work = HostWork()
        work.call, work.tensors = call, result
        if self._collected is not None:
            self._collected.append(work)
        return work

    def collect_into(self, works: list[Any] | None) -> None:
        self._collected = works

    def open_calls(self) -> list[Call]:
        return list(self._open)

    def drain(self, seconds: float | None) -> None:
        for call in list(self._open):
            if (it := call.handshake) is None or it.is_send or it.work.is_done():
                call.wait(seconds)
        self.checker.check_health()

    def _after_end(self) -> None:
        """Once the worker has ended, the backend writes to no tensor any more."""
        self._jobs.put(None)
        if self._worker is not None:
            self._worker.join()


class _Thread(threading.local):
    stream: _streams.Stream = None
    """The one on which this thread runs a call for another."""


_thread = _Thread()


def _context_of(launch: Launch) -> Context:
    """Lets another thread do what this one would have done now."""
    first = next(tensors_in(launch[1]), None)
    stream = None if first is None else _streams.after_current([first])
    return _on_behalf(stream, torch.is_inference_mode_enabled())


@contextlib.contextmanager
def _on_behalf(stream: _streams.Stream, is_inference: bool) -> Iterator[None]:
    _thread.stream = stream
    try:
        with _streams.using(stream), torch.inference_mode(is_inference), torch.no_grad():
            yield
    finally:
        _thread.stream = None


def _copied(launch: Launch) -> Launch:
    """The program may change its lists once the method has returned."""

    def copy(item: Any) -> Any:
        return [copy(it) for it in item] if isinstance(item, list) else item

    return launch[0], tuple(map(copy, launch[1])), launch[2]
