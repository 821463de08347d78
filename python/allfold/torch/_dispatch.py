"""Sends each of a `Group`'s calls straight to the core, or through torch's dispatcher.

The dispatcher hands a call to the group's `Backend`, which shares the group's `Member`. So both
routes make the same call of the core's, in the same order, and ranks need not take the same one.
"""

import threading
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allfold._errors import Error
from allfold._torch_internals import is_fake, is_in_fake_mode, is_work_registered, untraced
from allfold.torch import _old_torch
from allfold.torch._methods import Method, Methods, native_method
from allfold.torch._operators import OPERATORS, Operator, tensors_in
from allfold.torch._versions import HAS_SOUND_BACKENDS
from allfold.torch._work import Work, ended_work

_Class = TypeVar("_Class", bound=type)

# C++ looks for an override under these names if it finds none under the new one, so with them
# defined, no call could get past us to the dispatcher. Torch's own methods of these names call ours.
_FALLBACK_NAMES = {
    "alltoall_base",
    "allgather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced",
}

# For a blocking call, where torch cannot do without a handle.
_ENDED = ended_work()


class _Thread(threading.local):
    served: list[Work] | None = None
    """While this thread is in the dispatcher: the handles of the calls that have reached us."""


_thread = _Thread()


def with_both_routes(group_class: _Class) -> _Class:
    """Gives a group's class the methods that choose a route. One that it has already is kept, and
    finds the general one under its own name with ``routed_`` before it."""
    for operator in OPERATORS:
        routed = _routed(operator)
        for name in operator.methods.split():
            if name in vars(group_class):
                setattr(group_class, f"routed_{name}", routed)
            elif name in _FALLBACK_NAMES and name != operator.method:
                setattr(group_class, name, vars(dist.ProcessGroup)[name])
            else:
                setattr(group_class, name, routed)
    return group_class


def serving_the_dispatcher(backend_class: _Class) -> _Class:
    """For the class of a `Group`'s backend."""
    for operator in OPERATORS:
        for name in operator.methods.split():
            setattr(backend_class, name, _served(operator))
    return backend_class


def _routed(operator: Operator) -> Method:
    name = operator.method
    native, direct = native_method(operator), getattr(Methods, name)
    dispatched, served = getattr(dist.ProcessGroup, name), _served(operator)
    # Torch's own methods of those names would wrap `None` in a handle that crashes.
    when_blocking = _ENDED if _FALLBACK_NAMES & {*operator.methods.split()} - {name} else None

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            native
            and (work := self.make(native, args, kwargs, self._watchers)) is not NotImplemented
        ):
            return work or when_blocking
        arguments = (*args, *kwargs.values())
        if not self._watchers.would_see(arguments):
            return direct(self, *args, **kwargs) or when_blocking
        outer, _thread.served = _thread.served, (ours := list[Work]())
        try:
            with _old_torch.emulating_backend(operator, arguments, served):
                theirs = dispatched(self, *args, **kwargs)
        except Exception as cause:
            # A `TypeError` is about the method's arguments, and on neither route a call.
            is_refusal = not (ours or isinstance(cause, TypeError)) and _is_real(arguments)
            if is_refusal and operator.collective is not None:
                self.member.skip(operator.collective, next(tensors_in(arguments), None), cause)
            raise
        finally:
            _thread.served = outer
        is_under_way = theirs is not None and len(ours) == 1 and ours[0] is not _ENDED
        return _DispatchedWork(theirs, ours[0]) if is_under_way else theirs

    # Torch's method calls the override again, unless it is called from a function of that name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _served(operator: Operator) -> Method:
    direct = getattr(Methods, operator.method)

    def method(self: Methods, *args: Any, **kwargs: Any) -> Work | None:
        served = [] if _thread.served is None else _thread.served
        served.append(_ENDED)  # The core has had the call even if it raises.
        served[-1] = work = direct(self, *args, **kwargs) or _ENDED
        return None if operator.name == "monitored_barrier_" else work

    return method


def _is_real(arguments: object) -> bool:
    """Whether a call was meant to reach the other ranks."""
    if is_in_fake_mode():
        return False
    return not any(tensor.is_meta or is_fake(tensor) for tensor in tensors_in(arguments))


@untraced
class _DispatchedWork(dist.Work):
    """The dispatcher's handle must be the one that is waited for, as torch's registry holds it and
    a mode may have replaced it. But it passes on few of the other questions to ours."""

    def __init__(self, theirs: Any, ours: Work) -> None:
        super().__init__()
        self._theirs, self._ours = theirs, ours

    def wait(self, timeout: timedelta | None = None) -> bool:
        has_ended: bool = self._theirs.wait(timeout or timedelta(0))
        if not HAS_SOUND_BACKENDS and is_work_registered():
            self._theirs.synchronize()  # There, only this takes it out of the registry.
        return has_ended

    def get_future(self) -> Future[list[Tensor]]:
        # Torch's plain handle would give the same future, less our wait that notices Ctrl-C.
        work = self._ours if type(self._theirs) is dist.Work else self._theirs
        future: Future[list[Tensor]] = work.get_future()
        return future

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._ours.is_completed()

    def exception(self) -> Error | None:
        return self._ours.exception()

    def is_success(self) -> bool:
        return self._ours.is_success()

    def result(self) -> list[Tensor]:
        return self._ours.result()

    def source_rank(self) -> int:
        return self._ours.source_rank()

    _source_rank = source_rank

    def get_future_result(self) -> Future[int]:
        return self._ours.get_future_result()

    def _get_sequence_number(self) -> int:
        return self._ours._get_sequence_number()

    def _get_op_type(self) -> int:
        return self._ours._get_op_type()

    @property
    def timeout(self) -> timedelta:
        return self._ours.timeout
