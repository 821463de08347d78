"""A DDP loop that goes on when ranks are lost, and takes in new ones."""

import io
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from allfold import _native, _register, _torch_internals
from allfold._errors import ExcludedError, MismatchError, NoQuorumError, VerdictError
from allfold._process import Process
from allfold.torch import _errors
from allfold.torch._error_state import ErrorState
from allfold.torch._member import Member
from allfold.torch._wrapping import inner

_T = TypeVar("_T")


def _keep_buffers(model: torch.nn.Module) -> Callable[[], None]:
    """Returns what puts them back. A forward pass may change a buffer in place, or replace it."""
    tables = [(table, dict(table)) for table in map(_torch_internals.buffers_of, model.modules())]
    values = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]

    def restore() -> None:
        for table, earlier in tables:
            table.clear()
            table.update(earlier)
        for buffer, value in values:
            buffer.data.copy_(value)

    return restore


def _config_for(backend: str, model: torch.nn.Module) -> inner.Config | None:
    """`None` if allfold moves the data itself."""
    if backend == "allfold":
        return None
    if (wrapped := _register.WRAPPED.get(backend)) is None:
        names = ", ".join(map(repr, ["allfold", *_register.WRAPPED]))
        raise _errors.make("Invalid", f"a Replica's backend is one of {names}, not {backend!r}", [])
    inner.check_available(wrapped)
    devices = (it.device for it in model.parameters() if it.device.type == wrapped.devices[0])
    return inner.Config(wrapped, inner.choose_device(wrapped, next(devices, None), 0), None)


class Replica:
    """This process's copy of a model in data-parallel training.

    It takes the place of `init_process_group` and of `DistributedDataParallel`, and makes both
    anew whenever the ranks change. Rank 0 then gives all the others its state.
    """

    steps: int
    """How many steps have been applied."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *others: Any,
        backend: str = "allfold",
        timeout: timedelta = timedelta(minutes=30),
        has_died: Callable[[Process], bool] | None = None,
        **ddp_options: Any,
    ) -> None:
        """Joins the launcher's job, or under ``ALLFOLD_JOIN=1`` waits to be taken into it.

        `others` have `state_dict` and `load_state_dict`, as a scheduler does. While there is no
        quorum, `has_died` gets the `Process` of each missing rank, to ask the launcher.
        """
        if dist.is_initialized():
            raise _errors.make("Invalid", "a Replica makes the default group itself", [])
        if not isinstance(timeout, timedelta):
            message = f"a Replica's timeout is a timedelta, not {type(timeout).__name__}"
            raise _errors.make("Invalid", message, [])
        for stateful in (model, optimizer, *others):
            if not all(hasattr(stateful, name) for name in ("state_dict", "load_state_dict")):
                kind = type(stateful).__name__
                message = f"a Replica needs state_dict and load_state_dict, which {kind} lacks"
                raise _errors.make("Invalid", message, [])
        self._backend, self._config = backend, _config_for(backend, model)
        self._blameless_losses = 0
        self.steps = 0
        self._model, self._optimizer = model, optimizer
        self._stateful: list[Any] = [model, optimizer, *others]
        self._timeout, self._ddp_options = timeout, ddp_options
        self._has_died = has_died
        self._ddp: DistributedDataParallel | None = None
        self._may_grow = self._has_made_default = False
        error_state = ErrorState()
        native = _native.Group(error_state, name="world", timeout=timeout.total_seconds())
        self._has_state = not native.former_ranks
        self._member = Member(native, error_state, timeout)
        self._sync_state()

    def step(self, compute: Callable[[DistributedDataParallel], _T]) -> _T:
        """Applies one step on all ranks that go on, and returns what `compute` did.

        `compute` runs the forward and the backward pass. After a loss it runs again, with another
        rank and world size, so it should pick its batch from those and `steps`.
        """
        if self._may_grow:
            self._may_grow = False
            self._admit_joiners()
        while True:
            restore_buffers = _keep_buffers(self._model)
            self._optimizer.zero_grad()
            if results := self._run_and_vote(lambda: compute(self._wrapped())):
                break
            restore_buffers()
            self._shrink()
            self._sync_state()
        self._optimizer.step()
        self.steps += 1
        self._blameless_losses = 0
        self._may_grow = True
        return results[0]

    def _wrapped(self) -> DistributedDataParallel:
        if self._ddp is None:
            # Its own broadcast is in place, so a loss in that could spoil every copy of the model.
            self._ddp = DistributedDataParallel(self._model, init_sync=False, **self._ddp_options)
        return self._ddp

    def _admit_joiners(self) -> None:
        error_state = ErrorState()
        try:
            larger = self._retry_until_quorum(lambda: self._member.native.grow(error_state))
        except (ExcludedError, MismatchError):
            raise
        except VerdictError:
            self._shrink()
        else:
            if larger is None:
                return
            self._move_to(Member(larger, error_state, self._timeout))
        self._sync_state()

    def _sync_state(self) -> None:
        """Gives all ranks rank 0's state. It follows every change of members, since the ranks may
        disagree on whether any is new."""
        while True:
            if self._member.rank == 0 and not self._has_state:
                message = "all ranks that had the model were lost before they could hand it over"
                raise _errors.make("Dead", message, [])
            if states := self._run_and_vote(self._state_of_rank_0):
                break
            self._shrink()
        if self._member.rank != 0:
            self.steps, *parts = torch.load(states[0], map_location="cpu", weights_only=False)
            for stateful, part in zip(self._stateful, parts, strict=True):
                stateful.load_state_dict(part)
        self._has_state = True

    def _state_of_rank_0(self) -> io.BytesIO:
        if not dist.is_initialized():
            self._make_default()
        saved, native = io.BytesIO(), self._member.native
        if self._member.rank == 0:
            torch.save([self.steps, *(stateful.state_dict() for stateful in self._stateful)], saved)
        # By hand, since `broadcast_object_list` would make three more copies of it.
        length = torch.tensor(saved.tell(), device="cpu")
        native.collective("broadcast", None, length, None, None, 0)
        if self._member.rank != 0:
            saved.seek(int(length) - 1)
            saved.write(b"\0")
        data = torch.frombuffer(saved.getbuffer(), dtype=torch.uint8)
        native.collective("broadcast", None, data, None, None, 0)
        saved.seek(0)
        return saved

    def _run_and_vote(self, work: Callable[[], _T]) -> list[_T]:
        """`[work()]` if `work` succeeded on all ranks that go on, or else `[]`."""
        results = []
        try:
            result = work()
            if self._member.wrapper is not None:
                # The device may not have made the calls yet, and an abort would leave garbage.
                self._member.confirm()
            results.append(result)
        except Exception as error:
            if not self._is_loss(error):
                raise
        return (
            results
            if self._retry_until_quorum(lambda: self._member.native.agree(bool(results)))
            else []
        )

    def _is_loss(self, error: Exception) -> bool:
        """Whether the ranks can try again in a new group."""
        wrapper, state = self._member.wrapper, self._member.error_state
        if wrapper is not None:
            wrapper.notice_verdict()
        # After an abort, the program may have met garbage, and raised anything.
        has_failed = wrapper is not None and wrapper.error() is not None
        # DDP keeps only a verdict's message.
        has_failed |= isinstance(error, RuntimeError) and state.verdict is not None
        if isinstance(error, MismatchError) or state.verdict == "Mismatch":
            return False
        # This rank's own trouble, such as a failed GPU, is not mended by re-forming.
        if state.verdict == "Aborted" and state.culprits == [self._member.rank]:
            return False
        # Nor, if it comes again at once, is trouble in the inner backend for which no rank is dropped.
        self._blameless_losses += (
            self._config is not None and state.verdict is not None and not state.culprits
        )
        return (has_failed or isinstance(error, VerdictError)) and self._blameless_losses < 2

    def _shrink(self) -> None:
        error_state = ErrorState()
        smaller = self._retry_until_quorum(lambda: self._member.native.shrink(error_state, None))
        self._move_to(Member(smaller, error_state, self._timeout))

    def _retry_until_quorum(self, call: Callable[[], _T]) -> _T:
        """Retries without a quorum: a partition may heal, or the launcher may learn of a death."""
        deadline, has_warned = time.monotonic() + self._timeout.total_seconds(), False
        while True:
            try:
                return call()
            except NoQuorumError as error:
                if time.monotonic() > deadline:
                    raise
                if not self._confirm_deaths(error.ranks) and not has_warned:
                    has_warned = True
                    warnings.warn(f"{error}; trying again for {self._timeout}", stacklevel=1)

    def _confirm_deaths(self, missing: Sequence[int]) -> bool:
        if self._has_died is None:
            return False
        native = self._member.native
        native.confirm_dead(
            dead := [r for r in missing if self._has_died(Process(*native.process_of(r)))]
        )
        return bool(dead)

    def _move_to(self, member: Member) -> None:
        # The buckets go with it. A failed call keeps any that it may still touch.
        if self._ddp is not None:
            _torch_internals.remove_autograd_hooks(self._ddp)
        self._ddp = None
        self._member.leave()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._member = member

    def _make_default(self) -> None:
        """The store is this process's own, so that no rank's loss takes it away."""
        if self._config is not None:
            self._member.wrap(self._config)
        excepthook = sys.excepthook
        dist.init_process_group(
            self._backend,
            store=_torch_internals.c10d.HashStore(),
            rank=self._member.rank,
            world_size=self._member.size,
            timeout=self._timeout,
            pg_options=self._member,
        )
        # Torch would wrap this once more each time.
        if self._has_made_default:
            sys.excepthook = excepthook
        self._has_made_default = True
