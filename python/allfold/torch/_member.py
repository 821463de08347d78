"""This rank's membership of one torch group: forming it, making a call, and leaving."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from allfold import _exit, _native
from allfold._errors import (
    ConflictError,
    DeviceError,
    Error,
    MismatchError,
    TimedOutError,
    VerdictError,
)
from allfold.torch import _calls, _errors, _order, _staging, _streams
from allfold.torch._calls import Call, Deferred
from allfold.torch._error_state import ErrorState
from allfold.torch._member_lists import MemberLists
from allfold.torch._pool import Pool
from allfold.torch._staging import Staging
from allfold.torch._uses import Uses
from allfold.torch._work import Work

Op = str | tuple[str, float]

# For open calls at exit, where nothing tells a program that has ended well from `sys.exit(1)`.
_EXIT_SECONDS = 30.0

_KINDS_OF_REFUSAL: dict[type, str] = {ConflictError: "Conflict", DeviceError: "Device"}

# Groups share an endpoint, which lives as long as one of them does. It reads these variables once,
# so a group that is made after one has changed gets another, with the protection that it asks for.
_SECURITY_VARIABLES = ("ALLFOLD_TLS", "ALLFOLD_SECRET", "ALLFOLD_IFNAME", "GLOO_SOCKET_IFNAME")
_endpoints: weakref.WeakValueDictionary[object, _native.Endpoint] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_endpoints.clear)


class Step(NamedTuple):
    """The arguments of one of the core's collectives."""

    data: Tensor | None = None
    out: Tensor | None = None
    op: Op | None = None
    root: int | None = None
    counts: list[int] | None = None
    out_counts: list[int] | None = None
    shape: Sequence[int] | None = None


class Plan(NamedTuple):
    """One of torch's collectives, in the core's terms."""

    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    result: list[Tensor]
    steps: Callable[[Staging], list[Step]]
    packs: bool = False


class Member:
    def __init__(self, native: _native.Group, error_state: ErrorState, timeout: timedelta):
        """`error_state` makes the exceptions of `native`."""
        self.native, self.error_state, self.timeout = native, error_state, timeout
        self.rank, self.size = native.rank, native.size
        self.pool = Pool(native)
        self.calls = 0
        """How many of torch's collectives it has made, less those that `shortcuts` have counted."""
        self.shortcuts: list[_native.Shortcut] = []
        self.member_lists: MemberLists | None = None
        """Only for a default group that has formed through a store."""
        self._endpoint: _native.Endpoint | None = None
        self._stream = self.native.stream
        self._has_left = False
        self._pid = os.getpid()
        _exit.close_at_exit(self)

    @classmethod
    def form(
        cls,
        store: Store,
        rank: int,
        size: int,
        name: str,
        timeout: timedelta,
        job: str | None = None,
    ) -> "Member":
        # Until there is a default group, this is that group.
        job_rank = dist.get_rank() if dist.is_initialized() else rank
        security = tuple(map(os.environ.get, _SECURITY_VARIABLES))
        endpoint = _endpoints.get(security) or _native.Endpoint(_errors.make, job_rank)
        _endpoints[security] = endpoint
        native = _native.Group(
            error_state := ErrorState(),
            rank=rank,
            size=size,
            name=name,
            timeout=timeout.total_seconds(),
            job=job,
            store=store,
            endpoint=endpoint,
        )
        member = cls(native, error_state, timeout)
        member._endpoint = endpoint
        return member

    def subgroup(self, name: str, ranks: list[int], timeout: timedelta) -> "Member":
        """Forms a subgroup through this group, with no store."""
        member = Member(
            self.native.subgroup(error_state := ErrorState(), name, ranks), error_state, timeout
        )
        member.set_timeout(timeout)
        return member

    def shrink_to(self, ranks: list[int]) -> "Member":
        member = Member(
            self.native.shrink(error_state := ErrorState(), ranks), error_state, self.timeout
        )
        member._endpoint = self._endpoint
        self.leave()
        return member

    def collective(
        self, name: str, make_plan: Callable[[], Plan], is_async: bool, timeout: float | None = None
    ) -> Work | None:
        """Only an async call has a handle. `timeout` replaces the group's.

        Whatever `make_plan` or its steps raise is a refusal, which the peers hear of.
        """
        try:
            plan = make_plan()
        except BaseException as cause:
            self._refuse(name, cause)
        if _order.QUEUES and _order.must_wait(self.native):
            # A blocking call is queued too, or one from a signal handler would overtake it.
            make = functools.partial(self._queue, name, plan, timeout)
            stream = _streams.after_current([*plan.reads, *plan.writes])
            work = self.defer(name, make, plan.result, stream)
        elif is_async or timeout is not None:
            work = Work(self._queue(name, plan, timeout), plan.result)
        else:
            self._call(name, plan)
            return None
        if is_async:
            return work
        self.block_on(work, timeout)
        return None

    def block_on(self, work: Work, timeout: float | None) -> None:
        """Makes a blocking call of an async one. It ends in a verdict rather than go on behind
        the program's back, so its `timeout` also ends the earlier calls that hold it up."""
        with self._aborting_if_interrupted():
            try:
                work.wait_seconds(timeout)
            except TimedOutError:
                assert timeout is not None
                with self._timeout_of(timeout):
                    work.wait()

    def defer(
        self,
        name: str,
        make: Callable[[], Call | None],
        result: list[Tensor],
        stream: _streams.Stream,
    ) -> Work:
        """Has another thread make an async collective on `stream`, in its turn."""
        if os.getpid() != self._pid:
            return Work(make(), result)  # It raises, as any call of a forked child does.
        return Work(Deferred(self.native, name, make, stream), result)

    def _call(self, name: str, plan: Plan) -> None:
        steps = self._prepare(name, plan, staging := Staging())
        if len(steps) == 1:
            self.native.collective(name, None, *steps[0])
        else:
            self._queue_all_and_wait(name, steps)
        if _calls.OPEN:
            _calls.close_ended(self.native)
        if staging.copies:
            staging.copy_back()

    def _queue_all_and_wait(self, name: str, steps: list[Step]) -> None:
        """Queues all before it waits, so that a signal handler's call can't come between two."""
        last = None
        try:
            for step in steps:
                last = self.native.collective(name, self._stream, *step)
        finally:
            if last is not None:
                self.native.block_on(last)

    def _queue(self, name: str, plan: Plan, timeout: float | None) -> Call:
        steps = self._prepare(name, plan, staging := Staging())
        works: list[Any] = [
            self.native.collective(name, self._stream, *step, timeout=timeout) for step in steps
        ]
        return Call(self.native, name, works, Uses(plan.reads, plan.writes), staging)

    def _prepare(self, name: str, plan: Plan, staging: Staging) -> list[Step]:
        try:
            self._resolve_conflicts(plan.reads, plan.writes, plan.packs)
            if not (steps := plan.steps(staging)):
                raise ValueError("the list has no tensors")
        except BaseException as cause:
            self._refuse(name, cause)
        return steps

    def skip(self, name: str, cause: Exception) -> None:
        """For a collective that torch refused before it reached us. The peers must hear of it, or
        this rank's next call would pair with it."""
        with contextlib.suppress(Error):
            self._refuse(name, cause)

    def _refuse(self, name: str, cause: BaseException) -> NoReturn:
        with self._aborting_if_interrupted():
            _order.await_turn(self.native)
        self.native.refuse(name, cause, isinstance(cause, ConflictError))

    @contextlib.contextmanager
    def _aborting_if_interrupted(self) -> Iterator[None]:
        """For a blocking call, which cannot be left half made."""
        try:
            yield
        except Error:
            raise
        except BaseException:
            self.native.abort("it was interrupted in a blocking call")
            raise

    def transfer(self, name: str, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        is_send, staging = name == "send", Staging()
        try:
            tensor = _staging.only(tensors)
            reads, writes = ([tensor], []) if is_send else ([], [tensor])
            self._resolve_conflicts(reads, writes)
            data = staging.input(tensor) if is_send else staging.output(tensor)
        except (ValueError, RuntimeError) as cause:
            kind = _KINDS_OF_REFUSAL.get(type(cause), "Invalid")
            message = f'{name} on group "{self.native.name}" was refused: {cause}'
            raise _errors.make(kind, message, []) from None
        work = self.native.transfer(self._stream, is_send, data, peer, tag)
        return Work(Call(self.native, name, [work], Uses(reads, writes), staging), tensors)

    def _resolve_conflicts(
        self, reads: Sequence[Tensor], writes: Sequence[Tensor], packs: bool = False
    ) -> None:
        _staging.check(tensors := [*reads, *writes])
        if _calls.OPEN:
            is_staged = packs or not all(map(_staging.is_direct, tensors))
            _calls.resolve_conflicts(self.native, Uses(reads, writes), is_staged)

    @contextlib.contextmanager
    def _timeout_of(self, seconds: float) -> Iterator[None]:
        self.native.set_timeout(seconds)
        try:
            yield
        finally:
            self.native.set_timeout(self.timeout.total_seconds())

    def set_timeout(self, timeout: timedelta) -> None:
        self.native.set_timeout(timeout.total_seconds())
        self.timeout = timeout

    def abort(self) -> None:
        self.error_state.note("Aborted")
        self.native.abort("torch aborted it")
        self.leave()

    def shutdown(self, seconds: float | None = None) -> None:
        """Raises only for a mismatch that no call has reported, as after a lone wrong send, or if
        open calls take more than `seconds`."""
        # A forked child only lets go of its copy.
        if self._has_left or os.getpid() != self._pid:
            return
        was_reported, is_failing = self.error_state.verdict is not None, _exit.is_failing()
        try:
            if is_failing:
                with contextlib.suppress(Error):
                    _calls.await_all_but_unmatched_receives(self.native, _exit.FAILING_SECONDS)
            elif _calls.await_all_but_unmatched_receives(self.native, seconds):
                self.native.shutdown()
        except MismatchError:
            if not was_reported:
                raise
        except VerdictError:
            pass
        finally:
            self.leave(is_crash=is_failing)

    def leave(self, is_crash: bool = False) -> None:
        self._has_left = True
        self.native.leave(is_crash)
        self.pool.close()
        _calls.close_ended(self.native)

    def _close_at_exit(self, is_crash: bool) -> None:
        if is_crash:
            self.leave(is_crash=True)
        else:
            self.shutdown(_EXIT_SECONDS)
