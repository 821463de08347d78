"""What torch before 2.14 needs, since it has no `Backend` in Python."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import Work

from allfold import _register
from allfold._torch_internals import c10d, group_named, register_work, schema_of
from allfold.torch import _errors, _kernels
from allfold.torch._operators import OPERATORS, Operator
from allfold.torch._versions import HAS_PYTHON_BACKENDS, HAS_SOUND_BACKENDS

_TorchGroup: Any = c10d.ProcessGroup
_ReduceOp: Any = c10d.ReduceOp
_ALL_GATHER = next(operator for operator in OPERATORS if operator.name == "_allgather_base_")


class BackendStub:
    """Answers what torch's Python code asks of a device's backend."""

    options = None
    supports_shrinking = False
    supports_coalescing = False
    supports_time_estimate = False

    def __init__(self, group: Any) -> None:
        self.supports_tensor_alloc = group.supports_tensor_alloc
        self.allocate_tensor = group.allocate_tensor
        self.name = group.getBackendName
        self._set_sequence_number_for_group = group._set_sequence_number_for_group
        # Otherwise torch would give this to NCCL, as what to split a new group from.
        self.supports_splitting = not _register.is_making_group()


class _Thread(threading.local):
    arguments: Sequence[Any] = ()
    """Of the group's method that has entered the dispatcher."""


_thread = _Thread()


@contextlib.contextmanager
def emulating_backend(
    operator: Operator, arguments: Sequence[Any], method: Callable[..., Any]
) -> Iterator[None]:
    """Where the dispatcher can't reach a `Backend` in Python, has it call `method` on the group.

    The kernel for that sits at the last dispatch key before the backends', below every watcher. It
    is added when an operator first needs it, and stays for traced graphs, which call the operator.
    """
    if not (HAS_SOUND_BACKENDS or HAS_PYTHON_BACKENDS and operator.method != "recv_anysource"):
        _kernels.register(operator, "BackendSelect", functools.partial(_serve, operator, method))
    outer, _thread.arguments = _thread.arguments, arguments
    try:
        yield
    finally:
        _thread.arguments = outer


def _reduce_op(boxed: Any) -> Any:
    """Python can read only the kind of the dispatcher's op, so a factor comes from the method."""
    kind = _ReduceOp.RedOpType(boxed.op())
    if kind != _ReduceOp.RedOpType.PREMUL_SUM:
        return _ReduceOp(kind)
    for argument in _thread.arguments:
        op = getattr(argument, "reduceOp", argument)
        if type(op) is _ReduceOp and op.op == kind:
            return op
    raise _errors.make("Invalid", "PREMUL_SUM in a traced graph needs torch 2.14", [])


# The arguments of operators that a method takes as fields of its options.
_OPTIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "reduce_op": ("reduceOp", _reduce_op),
    "root_rank": ("rootRank", int),
    "root_tensor": ("rootTensor", int),
    "async_op": ("asyncOp", bool),
    "timeout": ("timeout", lambda milliseconds: timedelta(milliseconds=milliseconds)),
}
_NOT_POSITIONAL = {*_OPTIONS, "process_group", "tensor", "device_ids", "sparse_indices"}


def _serve(
    operator: Operator,
    method: Callable[..., Any],
    arguments: _kernels.Arguments,
    pass_on: Callable[[_kernels.Arguments], Any],
) -> Any:
    if not _kernels.is_ours(arguments):
        return pass_on(arguments)
    group = _kernels.group_of(arguments)
    args = [value for name, value in arguments.items() if name not in _NOT_POSITIONAL]
    if operator.options is None:
        work = method(group, *args)
    else:
        options = operator.options()
        for name in arguments.keys() & _OPTIONS:
            field, convert = _OPTIONS[name]
            setattr(options, field, convert(arguments[name]))
        if operator.method == "monitored_barrier":
            method(group, options, *args)
            return None
        work = method(group, *args, options)
    boxed = _Holder.hold(work).boxed()
    return boxed if len(schema_of(operator.overload).returns) == 1 else (args[0], boxed)


class _Holder(_TorchGroup):  # type: ignore[misc]
    """C++ keeps the Python half of a handle alive only if it got the handle from an override."""

    @classmethod
    def hold(cls, work: Work) -> Any:
        group = cls(0, 1)
        group.work = work
        return _TorchGroup.barrier(group, c10d.BarrierOptions())

    def barrier(self, opts: object) -> Any:
        return self.work


def route_all_gather_out_through_python() -> None:
    """The C++ kernel of this functional collective, which Inductor emits, never looks for a
    group's Python methods. Its replacement does the same for any group, but from Python."""

    def all_gather_out(input: Tensor, group_size: int, group_name: Any, *, out: Tensor) -> Tensor:
        gather = getattr(group_named(group_name), _ALL_GATHER.method)
        register_work(out, gather(out, input.contiguous()))
        return out

    library = _kernels.library("_c10d_functional")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for device in "CPU", "CUDA":
            library.impl("all_gather_into_tensor_out", all_gather_out, device)
