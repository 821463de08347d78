"""Questions about a tensor that only torch can answer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from allfold import _torch_internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its elements may lie elsewhere than its storage says."""
    kind = type(tensor)
    return kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def memory_of(tensor: object) -> Tensor | None:
    """The tensor itself if its memory holds its values, or else a plain view of that memory. `None`
    for a wrapper. It raises for a tensor that no call can take."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    check_device(tensor)
    if tensor.layout is not torch.strided:
        raise ValueError(f"this call cannot take a tensor whose layout is {tensor.layout}")
    if is_wrapper(tensor):
        return None
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return _torch_internals.toggle_negative_view(tensor) if tensor.is_neg() else tensor


def check_device(tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"allfold takes only CPU and CUDA tensors, and this one is on {tensor.device}"
        )


def check_devices(tensors: Sequence[Tensor]) -> None:
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"a call's tensors must be on one device, not {sorted(map(str, devices))}")


def is_same_view(tensor: Tensor, other: Tensor) -> bool:
    """But for the dtype."""
    return len({(it.data_ptr(), it.shape, it.stride()) for it in (tensor, other)}) == 1


def covers_its_storage(tensor: Tensor) -> bool:
    storage, base = tensor.untyped_storage(), _torch_internals.base_of(tensor)
    if base is not None and base.untyped_storage().data_ptr() != storage.data_ptr():
        return False
    step = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != step:
            return False
        step *= length
    return 0 < tensor.nbytes == storage.nbytes()
