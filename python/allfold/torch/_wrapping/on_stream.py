"""A wrapped group whose inner backend, like NCCL, runs its calls in the order of a device's streams.

The host runs ahead of the device. So each call has an event from just before it, which says whether
the device has reached the call, and something that says whether it has ended.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from allfold import _native
from allfold._errors import AbortedError
from allfold._torch_internals import c10d, forget_coalescing, untraced
from allfold.torch import _errors
from allfold.torch._work import seconds
from allfold.torch._wrapping import graphs
from allfold.torch._wrapping.calls import Call, CallWork, Launch
from allfold.torch._wrapping.graphs import CAPTURES
from allfold.torch._wrapping.wrapper import MONITOR, Wrapper

# The bounds of a pause while a thread waits for the device.
_PAUSE_SECONDS = (0.00005, 0.001)
# A burst of calls polls by itself, since ended calls that pile up would set off Python's collector.
_CALLS_PER_POLL = 32


def _never() -> bool:
    return False


def _always() -> bool:
    return True


def _has_succeeded(work: Any) -> bool:
    """A call that has failed is complete too, and `wait` then raises."""
    return work.is_completed() and (work.wait() or True)


class StreamCall(Call):
    is_reached: Callable[[], bool] = staticmethod(_never)
    has_ended: Callable[[], bool] = staticmethod(_never)
    work: Any = None
    """The inner backend's handle, until the program's has taken it."""
    is_shaken = False
    """Whether a send or a receive has been compared with the other rank's."""
    is_batched = False
    """Whether it ends together with sends or receives that have other peers."""


@untraced
class StreamWork(CallWork):
    wrapper: "StreamWrapper"
    call: StreamCall
    calls: list[StreamCall]
    """More than `call` if they were coalesced."""
    work: Any = None
    _is_waited = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Orders the current stream after the call. Only with a time-out does it wait for the device."""
        wrapper, limit = self.wrapper, seconds(timeout) if timeout else None
        self._await_match(limit)
        if limit is not None:
            wrapper.await_calls(self.calls, limit)
        if self.work is not None:
            # A backend that is being aborted may block any question, with the GIL held.
            wrapper.checker.check_health()
            wrapper.order_after(self.work, () if self._is_waited else self.calls)
            self._is_waited = True
        wrapper.checker.check_health()
        return True

    def get_future(self) -> Future[list[Tensor]]:
        """The inner backend's is complete at once, and callbacks rely on running at once, in the
        program's order. So the wait for the signatures is here."""
        self._await_match(None)
        self.wrapper.checker.check_health()
        if self.work is not None:
            return self.work.get_future()  # type: ignore[no-any-return]
        future = Future[list[Tensor]](
            devices=list({it.device for it in self.tensors if not it.is_cpu})
        )
        future.set_result(self.tensors)
        return future

    def is_completed(self) -> bool:
        if not all(call.is_over for call in self.calls):
            self.wrapper.notice_verdict()
            self.wrapper.poll()
        return all(call.is_over for call in self.calls)

    def _get_duration(self) -> float:
        return self.work._get_duration()  # type: ignore[no-any-return]

    def _await_match(self, limit: float | None) -> None:
        for call in self.calls:
            if call.handshake is not None:
                self.wrapper.start_deadline(call)
            elif call.posted is not None:
                call.posted.wait(limit)


@untraced
class StreamWrapper(Wrapper):
    def __init__(self, *args: Any) -> None:
        self._collectives = collections.deque[StreamCall]()
        self._transfers: dict[StreamCall, None] = {}
        self._untimed = collections.OrderedDict[StreamCall, None]()
        """The transfers whose deadlines have not started, oldest first."""
        self._calls_made = 0
        self._collected: list[Any] | None = None
        self._batch: list[tuple[StreamCall, Launch, bool]] = []
        """The calls that are being coalesced, each with whether it is async."""
        super().__init__(*args)
        self.checker.note_poll()
        self._device: Any = self.config.device
        self._module = torch.get_device_module(self._device)
        self._side_stream: Any = None
        self.needs_batches = bool(getattr(self._backend, "supports_coalescing", False))
        graphs.patch(self.config.inner.devices[0], _poll_all)

    # Making calls

    def _collective(self, check: _native.Check, launch: Launch, result: list[Tensor]) -> Any:
        call, is_async = StreamCall(), check.is_async
        with self._launching:
            posted = self._post(call, check)
            if CAPTURES.under_way and self._module.is_current_stream_capturing():
                self._capture(call, check)
            else:
                self._collectives.append(call)
            if self._collected is not None and self.needs_batches:
                return self._add_to_batch(call, launch, result, is_async)
            if self._untimed:
                self.start_deadline(None)
            if is_async or posted.has_matched():
                self._launch_collective(call, launch)
            else:
                self._launch_after(posted.wait, lambda: self._launch_collective(call, launch))
        self._calls_made += 1
        if self._calls_made % _CALLS_PER_POLL == 0:
            self.poll()
        if is_async:
            return self._work([call], result)
        self._end_blocking([call])
        return None

    def _launch_collective(self, call: StreamCall, launch: Launch) -> None:
        try:
            if not call.is_over:
                call.is_reached = self._mark()
            call.work = self._launch(call, launch)
        except Exception as cause:
            call.has_ended = _always
            self._settle_refusal(call, cause)

    def _end_blocking(self, calls: list[StreamCall]) -> None:
        """Makes the current stream wait for calls that share one handle, if it does not yet."""
        work = calls[0].work
        try:
            if work is not None:
                work.wait()
            has_ended = _always if calls[0].is_over else self._mark()
        except Exception as error:
            self.fail_with(error)
        for call in calls:
            call.has_ended, call.work = has_ended, None
        # A barrier waits for the device, which an abort releases.
        self.checker.check_health()

    def _work(self, calls: list[StreamCall], result: list[Tensor]) -> StreamWork:
        work = StreamWork()
        work.wrapper, work.call, work.calls, work.tensors = self, calls[0], calls, result
        if self._collected is not None:
            self._collected.append(work)
        if not self._batch:
            self._give_handle(work)
        return work

    def _give_handle(self, work: StreamWork) -> None:
        if (inner := work.call.work) is None:
            self._end_blocking(work.calls)
            return
        work.work, has_ended = inner, functools.partial(_has_succeeded, inner)
        for call in work.calls:
            call.has_ended, call.work = _always if call.is_over else has_ended, None

    def _transfer(self, operator: str, message: Any, launch: Launch) -> StreamWork:
        (tensor, peer, _, payload), is_send = message, operator == "send"
        if peer is None:
            cause = f"{self.config.inner.name} cannot receive from any rank, so name the source"
            raise _errors.make("Invalid", cause, [])
        call = StreamCall()
        with self._launching:
            # As NCCL does, this pairs a rank's messages in order, whatever their tags.
            call.handshake = self._shake_hands(is_send, peer, 0, payload)
            self._transfers[call] = None
            is_captured = CAPTURES.under_way and self._module.is_current_stream_capturing()
            if is_captured:
                self._capture(call, None)
            if self._collected is not None and self.needs_batches:
                return self._add_to_batch(call, launch, [tensor], True)
            try:
                call.is_reached = _always if is_captured else self._mark()
                call.work = self._launch_transfer(call, launch)
            except Exception as error:
                self.fail_with(error)
            self._note_launched([call])
        return self._work([call], [tensor])

    def _note_launched(self, calls: list[StreamCall]) -> None:
        """Only receives may wait without a deadline, until something waits for them."""
        transfers = {call: call.handshake for call in calls if call.handshake and not call.is_over}
        is_batched = len({handshake.peer for handshake in transfers.values()}) > 1
        with self._ending_lock:
            for call in transfers:
                call.is_batched, self._untimed[call] = is_batched, None
        if any(call.name != "recv" and not call.is_over for call in calls):
            self.start_deadline(None)

    def _launch_transfer(self, call: StreamCall, launch: Launch) -> Any:
        """A first message holds the host until the peer has come, so a deadline runs meanwhile."""
        assert call.handshake is not None
        waiter = call.handshake.work.waiter()
        try:
            return launch[0](*launch[1], **launch[2])
        finally:
            waiter.close()

    def _mark(self) -> Callable[[], bool]:
        """Returns what says whether the device has done all that the current stream has now."""
        event = self._module.Event()
        event.record(self._module.current_stream(self._device))
        return event.query  # type: ignore[no-any-return]

    def order_after(self, work: Any, calls: Any) -> None:
        """The inner handle keeps its tensors alive, and a program that has waited for it expects to get
        their memory back. So from now on an event tells of the end of `calls`."""
        try:
            if not calls or CAPTURES.under_way:
                work.wait()
                return
            has_ended = _always if work.is_completed() else None
            work.wait()
            if has_ended is None:
                if self._side_stream is None:
                    self._side_stream = _stream_on(self._device)
                # The current stream may have other work before its wait, which is no part of the call.
                with self._module.stream(self._side_stream):
                    work.wait()
                    has_ended = self._mark()
        except Exception as error:
            self.fail_with(error)
        for call in calls:
            call.has_ended = has_ended

    def start_deadline(self, last: StreamCall | None) -> None:
        """For the transfer that something now waits for, or with `None` for the newest. The device
        runs a group's calls in order, so the earlier ones are waited for too."""
        with self._ending_lock:
            while self._untimed and (last is None or last in self._untimed):
                call, _ = self._untimed.popitem(last=False)
                it = call.handshake
                assert it is not None and it.peer is not None
                call.posted = self.checker.open_transfer(it.is_send, it.peer, call.is_batched)

    # Coalescing. The backend gets the calls only at the end, so that no error leaves its batch open.

    def collect_into(self, works: list[Any] | None) -> None:
        self._collected, self._collector = works, threading.get_ident()
        if works is None and self._batch:
            with self._launching:
                self._launch_batch(self._batch_work)

    def _abandon_batch(self, reason: str) -> None:
        is_batching = self._collected is not None and self.needs_batches
        if is_batching and self._collector == threading.get_ident():
            self._collected, self._batch = None, []
            self.native.abort(reason)
            forget_coalescing(lambda it: getattr(getattr(it, "member", None), "wrapper", 0) is self)

    def _add_to_batch(
        self, call: StreamCall, launch: Launch, result: list[Tensor], is_async: bool
    ) -> StreamWork:
        self._batch.append((call, launch, is_async))
        if len(self._batch) == 1:
            self._batch_work = self._work([call], list(result))
        else:
            self._batch_work.calls.append(call)
            self._batch_work.tensors.extend(result)
        return self._batch_work

    def _launch_batch(self, work: StreamWork) -> None:
        batch, self._batch = self._batch, []
        del self._batch_work
        for call, _, is_async in batch:
            if call.posted is not None and not is_async:
                call.posted.wait()
        self.checker.check_health()
        waiters = [call.handshake.work.waiter() for call in work.calls if call.handshake]
        try:
            is_reached = _always if work.call.is_over else self._mark()
            self._backend._start_coalescing()
            try:
                for call, launch, _ in batch:
                    call.is_reached = is_reached
                    (self._launch_transfer if call.handshake else self._launch)(call, launch)
            finally:
                work.call.work = self._backend._end_coalescing()
        except Exception as error:
            self.fail_with(error)
        finally:
            for waiter in waiters:
                waiter.close()
        self._note_launched(work.calls)
        self._give_handle(work)

    # Graphs

    def _capture(self, call: StreamCall, check: _native.Check | None) -> None:
        """A captured call is checked now. Each replay then counts as the graph's first collective on
        this group, or else as its first send or receive."""
        if call.posted is not None:
            call.posted.wait()
            call.posted.end()
        call.finish()
        if check is not None:
            CAPTURES.replays.pop((self, "transfer"), None)
            CAPTURES.replays.setdefault(self, functools.partial(self._replay, check, None))
        elif self not in CAPTURES.replays:
            replay = functools.partial(self._replay, None, call.handshake)
            CAPTURES.replays.setdefault((self, "transfer"), replay)

    def _replay(self, check: _native.Check | None, handshake: Any) -> Callable[[], None]:
        call = StreamCall()
        with self._launching:
            self.checker.check_health()
            if check is not None:
                self._post(call, check)
                self._collectives.append(call)
            else:
                call.handshake, call.is_shaken = handshake, True
                self._transfers[call] = self._untimed[call] = None
            self.start_deadline(None)
            call.is_reached = self._mark()
        return lambda: setattr(call, "has_ended", self._mark())

    # Following the device

    def poll(self) -> bool:
        if not (self._collectives or self._transfers):
            return False
        if CAPTURES.polling.acquire(blocking=False):
            try:
                if not (CAPTURES.under_way or self._ending):
                    with self.on_device():
                        self._poll_calls()
            except Exception as error:
                self.report(error)
            finally:
                CAPTURES.polling.release()
        return True

    def _poll_calls(self) -> None:
        collectives = self._collectives
        for _ in range(len(collectives)):
            posted = (call := collectives[0]).posted
            assert posted is not None
            if not (posted.has_matched() and call.has_ended() and posted.end()):
                if call.is_reached():
                    posted.reach()
                break
            collectives.popleft()
            call.has_ended = call.is_reached = _always
            call.finish()
        for call in list(self._transfers):
            self._poll_transfer(call)
        self.checker.note_poll()
        if collectives or self._transfers:
            with contextlib.suppress(AttributeError):
                if (kind := self._backend.get_error()) != c10d.ErrorType.SUCCESS:
                    raise RuntimeError(f"its communicator reports {kind.name}")

    def _poll_transfer(self, call: StreamCall) -> None:
        assert call.handshake is not None
        if not call.is_shaken and call.handshake.work.is_done():
            try:
                call.handshake.complete(self.checker)
            except AbortedError as error:
                # A receive that nothing waited for is only cancelled, but its kernel would stay.
                if not self.checker.has_verdict() and error.ranks:
                    self.checker.declare_absent(error.ranks[0])
                raise
            call.is_shaken = True
        if call.is_shaken and call.has_ended() and not self.checker.has_verdict():
            with self._ending_lock:
                del self._transfers[call]
                self._untimed.pop(call, None)
            if call.posted is not None:
                call.posted.end()
            call.has_ended = call.is_reached = _always
            call.finish()
        elif call.posted is not None:
            if call.is_shaken:
                call.posted.note_matched()
            if call.is_reached():
                call.posted.reach()

    def await_calls(self, calls: list[StreamCall], limit: float | None) -> None:
        """Waits for the device."""
        if CAPTURES.under_way:
            raise _errors.make("Invalid", "nothing can wait for the device during a capture", [])
        started = time.monotonic()
        for call in calls:
            while not call.is_over:
                self.poll()
                if call.is_over:
                    break
                self.checker.check_health()
                waited = time.monotonic() - started
                if limit is not None and waited >= limit:
                    raise call.timed_out(limit)
                time.sleep(min(_PAUSE_SECONDS[0] + waited / 64, _PAUSE_SECONDS[1]))
        self.checker.check_health()

    def drain(self, seconds: float | None) -> None:
        if self._batch:
            self._abandon_batch("waited for calls whose coalescing had not ended")
        self.await_calls([call for call in self._calls() if call.posted is not None], seconds)

    def open_calls(self) -> list[Call]:
        return [*self._calls()]

    def _calls(self) -> list[StreamCall]:
        return [*self._collectives.copy(), *self._transfers.copy()]

    def _before_abort(self) -> None:
        """An abort lets the kernels that are queued behind an open call run on garbage, which any group
        may then pass on. So all the groups of this process fail first."""
        if self.open_calls():
            for other in MONITOR.groups:
                self.checker.share_verdict(other.native)
        # No question to the backend may outlive it.
        if CAPTURES.polling.acquire(timeout=1):
            CAPTURES.polling.release()

    def _after_end(self) -> None:
        self._fail_open_calls()
        for call in self._calls():
            call.has_ended = call.is_reached = _never


def _stream_on(device: torch.device) -> Any:
    module = torch.get_device_module(device)
    return module.Stream(priority=-1) if device.type == "cpu" else module.Stream(device, -1)


def _poll_all() -> None:
    for group in MONITOR.groups:
        group.poll()
