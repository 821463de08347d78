"""What the native module needs from torch, and the Python functions that it calls in unusual cases."""

import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from allfold import _callbacks, _native, _torch_internals
from allfold.torch import _staging, _streams, _tensors
from allfold.torch._work import Work

_T = TypeVar("_T")

_OPS = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# An op's hash is the number of its kind, and costs less to read than the kind does.
OP_BY_HASH = {hash(ReduceOp(getattr(ReduceOp, theirs))): ours for theirs, ours in _OPS.items()}


class _Thread(threading.local):
    float8: "weakref.ref[Tensor] | None" = None
    """What this thread has last given to `dist.broadcast`, if that was a float8 tensor."""


_thread = _Thread()


def notice_float8(tensor: Tensor | None) -> None:
    _thread.float8 = None if tensor is None else weakref.ref(tensor)


def _float8_behind(data: Tensor) -> Tensor | None:
    noticed, _thread.float8 = _thread.float8, None
    original = None if noticed is None else noticed()
    return original if original is not None and _tensors.is_same_view(original, data) else None


def _op_with_factor(op: Any) -> tuple[str, float]:
    if op.op.name != "PREMUL_SUM":
        raise ValueError(f"there is no reduce op {op.op.name}")
    return "premul_sum", float(op.__getstate__()[1])


def _after_current_stream(
    tensors: Sequence[Tensor], function: Callable[[], _T]
) -> Callable[[], _T]:
    return _streams.bound_to(_streams.after_current(tensors), function)


ENVIRONMENT = _native.Environment(
    _tensors.PLAIN_TYPES,
    OP_BY_HASH,
    ReduceOp.__hash__,
    _torch_internals.VERSION_COUNTER,
    Work,
    types.SimpleNamespace(
        after_current_stream=_after_current_stream,
        check_devices=_tensors.check_devices,
        covers_its_storage=_tensors.covers_its_storage,
        float8_behind=_float8_behind,
        memory_of=_tensors.memory_of,
        new_staging=_staging.Staging,
        op_with_factor=_op_with_factor,
        sample_of=lambda dtype: torch.empty(1, dtype=dtype, device="cpu"),
        soon=_callbacks.soon,
        when_done=_callbacks.when_done,
    ),
)
