"""The methods that torch calls, under the names of all supported versions."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allfold import _native
from allfold._errors import VerdictError
from allfold.torch import _errors, _plans, _sparse
from allfold.torch._calls import OPEN
from allfold.torch._dynamo import untraced
from allfold.torch._member import Member, Plan
from allfold.torch._order import QUEUES
from allfold.torch._staging import PLAIN_TYPES, only
from allfold.torch._work import Work, seconds

_Method = TypeVar("_Method", bound=Callable[..., Any])
_AllreduceOptions = c10d.AllreduceOptions


def backend_of(group: Any, device: torch.device) -> "Methods | None":
    """What serves the group's tensors on `device`, if that is allfold."""
    if type(group) is c10d.ProcessGroup and torch.device(device.type) in group._device_types:
        group = group._get_backend(device)
        group = getattr(group, "wrapped_pg", group)
    return group if isinstance(group, Methods) else None


def as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def allreduce_options(opts: Any, timeout: timedelta | None, op: Any) -> Any:
    """In the short form, ``group.allreduce(tensor, op, timeout)``, `opts` is the op."""
    if isinstance(opts, _AllreduceOptions):
        return opts
    full, op = _AllreduceOptions(), opts if op is None else op
    if op is not None:
        full.reduceOp = op
    if timeout is not None:
        full.timeout = timeout
    return full


def _expand_short_form(group: "Methods", name: str, *args: Any, **kwargs: Any) -> Any:
    """Has torch's own overloads turn a short form, such as ``group.broadcast(tensor, 0)``, into
    the full one. They then call the method again."""
    return getattr(super(Methods, group), name)(*args, **kwargs)


def _takes(options: type, name: str | None = None) -> Callable[[_Method], _Method]:
    """For a method whose full form ends with these options. `name` is its oldest name."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def dispatch(group: "Methods", *args: Any, **kwargs: Any) -> Any:
            if not kwargs and args and isinstance(args[-1], options):
                return method(group, *args)
            if kwargs.keys() == {"opts"} and len(args) == method.__code__.co_argcount - 2:
                return method(group, *args, **kwargs)
            return _expand_short_form(group, name or method.__name__, *args, **kwargs)

        return cast(_Method, dispatch)

    return decorate


@untraced
class Methods:
    """Mixed into a `ProcessGroup` or a `Backend`."""

    def _serve(self, member: Member) -> None:
        self.member = member
        self._shortcut = self._make_shortcut(None, set())

    def _make_shortcut(
        self, watchers: _native.Watchers | None, reasons_to_dispatch: set[object]
    ) -> Callable[[object, object], bool]:
        shortcut = _native.Shortcut(
            self.member.native,
            watchers,
            reasons_to_dispatch,
            _AllreduceOptions,
            PLAIN_TYPES,
            c10d.ReduceOp,
            _plans.OP_BY_HASH,
        )
        self.member.shortcuts.append(shortcut)
        return shortcut.all_reduce

    def _run(self, name: str, opts: Any, plan: Callable[[], Plan]) -> Work | None:
        self.member.calls += 1
        if opts is None:
            return self.member.collective(name, plan, True)
        return self.member.collective(name, plan, opts.asyncOp, seconds(opts.timeout))

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None) -> Any:
        if not (OPEN or QUEUES) and self._shortcut(tensors, opts):
            return None
        return self._allreduce_in_general(as_list(tensors), allreduce_options(opts, timeout, op))

    def _allreduce_in_general(self, tensors: list[Tensor], opts: Any) -> Work | None:
        if len(tensors) == 1 and tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._run(
            "all_reduce", opts, lambda: _plans.all_reduce(only(tensors), _plans.op_of(opts))
        )

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> Work | None:
        self.member.calls += 1
        return _sparse.all_reduce(self.member, only(tensors), opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work | None:
        opts = opts or c10d.AllreduceCoalescedOptions()
        return self._run("all_reduce", opts, lambda: _plans.all_reduce_coalesced(tensors, opts))

    @_takes(c10d.ReduceOptions)
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._run("reduce", opts, lambda: _plans.reduce(self.member, tensors, opts))

    @_takes(c10d.BroadcastOptions)
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        return self._run("broadcast", opts, lambda: _plans.broadcast(self.member, tensors, opts))

    @_takes(c10d.AllgatherOptions)
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        plan = functools.partial(_plans.all_gather, self.member, outputs, inputs)
        return self._run("all_gather", opts, plan)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        plan = functools.partial(_plans.all_gather_coalesced, self.member, outputs, inputs)
        return self._run("all_gather", opts, plan)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self._run("all_gather", opts, lambda: _plans.all_gather_single(output, input))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        plan = functools.partial(_plans.all_gather_single_coalesced, self.member, outputs, inputs)
        return self._run("all_gather", opts, plan)

    @_takes(c10d.ReduceScatterOptions)
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> Work | None:
        plan = functools.partial(_plans.reduce_scatter, self.member, outputs, inputs, opts)
        return self._run("reduce_scatter", opts, plan)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        opts = opts or c10d.ReduceScatterOptions()
        plan = functools.partial(_plans.reduce_scatter_single, output, input, opts)
        return self._run("reduce_scatter", opts, plan)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        opts = opts or c10d.ReduceScatterOptions()
        plan = functools.partial(
            _plans.reduce_scatter_single_coalesced, self.member, outputs, inputs, opts
        )
        return self._run("reduce_scatter", opts, plan)

    @_takes(c10d.GatherOptions)
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._run("gather", opts, lambda: _plans.gather(self.member, outputs, inputs, opts))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        opts = opts or c10d.GatherOptions()
        plan = functools.partial(_plans.gather_single, self.member, output, input, opts)
        return self._run("gather", opts, plan)

    @_takes(c10d.ScatterOptions)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        plan = functools.partial(_plans.scatter, self.member, outputs, inputs, opts)
        return self._run("scatter", opts, plan)

    @_takes(c10d.AllToAllOptions)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        plan = functools.partial(_plans.all_to_all, self.member, outputs, inputs)
        return self._run("all_to_all", opts, plan)

    @_takes(c10d.AllToAllOptions, "alltoall_base")
    def all_to_all_single(
        self, output: Tensor, input: Tensor, out_rows: list[int], in_rows: list[int], opts: Any
    ) -> Work | None:
        plan = functools.partial(
            _plans.all_to_all_single, self.member, output, input, out_rows, in_rows
        )
        return self._run("all_to_all", opts, plan)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    @_takes(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work | None:
        return self._run("barrier", opts, _plans.barrier)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every rank learns who is missing. Gloo's words follow, as programs look for them."""
        timeout = getattr(timeout, "timeout", timeout)
        if timeout is None or timeout < timedelta(0):
            timeout = self.member.timeout
        self.member.calls += 1
        try:
            self.member.collective("barrier", _plans.barrier, False, timeout.total_seconds())
        except VerdictError as error:
            summary = _gloo_message(self.member.rank, error, timeout, wait_all_ranks)
            message = f"{error}\n  As Gloo would put it, where only rank 0 checks: {summary}"
            raise _errors.reworded(error, message) from None

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        return self.member.transfer("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        return self.member.transfer("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.member.transfer("recv", tensors, None, tag)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        return self.member.pool.empty(size, dtype)

    def getBackendName(self) -> str:
        return "allfold"

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.member.abort()

    def get_error(self) -> c10d.ErrorType:
        """By the verdict that a call has reported."""
        kinds = {None: c10d.ErrorType.SUCCESS, "Late": c10d.ErrorType.TIMEOUT}
        return kinds.get(self.member.error_state.verdict, c10d.ErrorType.COMM_ERROR)

    supports_abort_hooks = True

    def register_abort_hook(self, hook_id: int, hook: Callable[[], None]) -> None:
        self.member.error_state.hooks[hook_id] = hook

    def unregister_abort_hook(self, hook_id: int) -> None:
        self.member.error_state.hooks.pop(hook_id, None)

    def shutdown(self) -> None:
        self.member.shutdown()

    def _set_sequence_number_for_group(self) -> None:
        """It starts at zero on every rank, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self.member.calls + sum(shortcut.calls for shortcut in self.member.shortcuts)


def _gloo_message(rank: int, error: VerdictError, timeout: timedelta, names_all: bool) -> str:
    time = f"{timeout // timedelta(milliseconds=1)} ms"
    if rank != 0:
        return (
            f"Rank {rank} successfully reached monitoredBarrier, but received errors while "
            "waiting for send/recv from rank 0."
        )
    if not timeout or not error.ranks:
        return f"Rank 0 timed out in monitoredBarrier after {time}."
    who = f"Ranks {', '.join(map(str, error.ranks))}" if names_all else f"Rank {error.ranks[0]}"
    return f"{who} failed to pass monitoredBarrier in {time}."
