"""What allfold adds to DDP, for the whole process. Other backends get the same results with it."""

import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from allfold import _native, _torch_internals
from allfold._torch_internals import c10d, untraced
from allfold.torch import _backward
from allfold.torch._futures import CallFuture
from allfold.torch._methods import backend_of

Hook = Callable[[Any, Any], Future[Tensor]]


def patch() -> None:
    _torch_internals.subclass_reducer(_Reducer)
    _torch_internals.replace_hook_registration(_register_programs_hook, _register_built_in_hook)


@untraced
class _Reducer:
    """Mixed into the C++ object that reduces a model's gradients."""

    def __init__(self, parameters: list[Tensor], *args: Any, **kwargs: Any) -> None:
        super().__init__(parameters, *args, **kwargs)  # type: ignore[call-arg]
        given = (*args, *kwargs.values())
        self.group = next((it for it in given if isinstance(it, dist.ProcessGroup)), None)
        self.backend = backend_of(self.group, parameters[0].device) if parameters else None
        self.has_hook = False
        self._elements = sum(parameter.numel() for parameter in parameters)

    def prepare_for_backward(self, *args: Any) -> None:
        if self.backend is not None and not self.has_hook:
            _backward.expect_buckets(self.backend.member.native, self._elements)
        super().prepare_for_backward(*args)  # type: ignore[misc]


def _is_ours(reducer: object) -> bool:
    return isinstance(reducer, _Reducer) and reducer.backend is not None


def register_hook(reducer: Any, state: object, hook: Hook) -> None:
    """For a hook whose callbacks make no collective."""

    @untraced
    def run(state: object, bucket: Any) -> Future[Tensor]:
        future = hook(state, bucket)
        # DDP has an error of its own for anything but a future.
        if bucket.is_last() and hasattr(future, "add_done_callback"):
            _torch_internals.call_at_end_of_backward(_wait_that_runs_handlers(future))
        return future

    _torch_internals.register_comm_hook(reducer, state, run if _is_ours(reducer) else hook)
    if isinstance(reducer, _Reducer):
        reducer.has_hook = True


def _wait_that_runs_handlers(future: Future[Tensor]) -> Callable[[], object]:
    """See `_backward`."""
    if isinstance(future, CallFuture):
        return future.wait_for_call
    is_done = threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    return is_done.wait


def _register_programs_hook(reducer: object, state: object, hook: Hook) -> None:
    """Its callbacks may make collectives, on any group, which must not race with the next bucket's."""

    @untraced
    def run_in_order(state: object, bucket: Any) -> Future[Tensor]:
        with _native.HookRun():
            return hook(state, bucket)

    register_hook(reducer, state, run_in_order)


def _register_built_in_hook(reducer: Any, kind: Any) -> None:
    """DDP's ``FP16_COMPRESS`` hook is written in C++, and asserts that a future holds a C++ list,
    which none made in Python can. Torch's Python hook with the same arithmetic takes its place."""
    if not (_is_ours(reducer) and kind == c10d.BuiltinCommHookType.FP16_COMPRESS):
        _torch_internals.register_built_in_hook(reducer, kind)
        return
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    register_hook(reducer, reducer.group, fp16_compress_hook)
