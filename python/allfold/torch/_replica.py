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

from allfold import _native, _torch_internals
from allfold._errors import ExcludedError, MismatchError, NoQuorumError, VerdictError
from allfold._process import Process
from allfold.torch import _errors
from allfold.torch._error_state import ErrorState
from allfold.torch._member import Member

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
        self.steps = 0
        self._model, self._optimizer = model, optimizer
        self._stateful: list[Any] = [model, optimizer, *others]
        self._timeout, self._ddp_options = timeout, ddp_options
        self._has_died = has_died
        self._ddp: DistributedDataParallel | None = None
        self._may_grow = False
        error_state = ErrorState()
        native = _native.Group(error_state, name="world", timeout=timeout.total_seconds())
        self._has_state = not native.former_ranks
        self._make_default(Member(native, error_state, timeout))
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
        saved = io.BytesIO()
        if self._member.rank == 0:
            torch.save([self.steps, *(stateful.state_dict() for stateful in self._stateful)], saved)
        # By hand, since `broadcast_object_list` would make three more copies of it.
        dist.broadcast(length := torch.tensor(saved.tell(), device="cpu"), 0)
        if self._member.rank != 0:
            saved.seek(int(length) - 1)
            saved.write(b"\0")
        dist.broadcast(torch.frombuffer(saved.getbuffer(), dtype=torch.uint8), 0)
        saved.seek(0)
        return saved

    def _run_and_vote(self, work: Callable[[], _T]) -> list[_T]:
        """`[work()]` if `work` succeeded on all ranks that go on, or else `[]`."""
        results = []
        try:
            results.append(work())
        except MismatchError:
            raise  # It would come again in the next try.
        except VerdictError:
            if self._has_aborted():
                raise
        except RuntimeError:
            # DDP keeps only a verdict's message.
            if self._member.error_state.verdict in (None, "Mismatch") or self._has_aborted():
                raise
        return (
            results
            if self._retry_until_quorum(lambda: self._member.native.agree(bool(results)))
            else []
        )

    def _has_aborted(self) -> bool:
        """Whether the trouble is this rank's own, such as a failed GPU. No re-forming mends it."""
        error_state = self._member.error_state
        return error_state.verdict == "Aborted" and error_state.culprits == [self._member.rank]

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
        dist.destroy_process_group()
        # Torch would wrap this once more each time.
        excepthook = sys.excepthook
        self._make_default(member)
        sys.excepthook = excepthook

    def _make_default(self, member: Member) -> None:
        """The store is this process's own, so that no rank's loss takes it away."""
        self._member = member
        dist.init_process_group(
            "allfold",
            store=_torch_internals.c10d.HashStore(),
            rank=member.rank,
            world_size=member.size,
            timeout=self._timeout,
            pg_options=member,
        )
