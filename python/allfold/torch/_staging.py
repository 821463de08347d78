"""Copies for what the core cannot use in place: lists, lazy signs, wrapper subclasses, and CUDA
tensors with too many strided axes."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from allfold._native import MOST_CUDA_AXES
from allfold.torch import _streams

_T = TypeVar("_T")

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its elements may lie elsewhere than its storage says."""
    kind = type(tensor)
    return kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_direct(tensor: Tensor) -> bool:
    if is_wrapper(tensor) or tensor.is_neg() or tensor.is_conj():
        return False
    return tensor.is_cpu or tensor.dim() <= MOST_CUDA_AXES or tensor.is_contiguous()


def only(items: Sequence[_T]) -> _T:
    """Torch passes one item for each device of the process."""
    if len(items) != 1:
        raise ValueError(f"expected a list with one item, not {len(items)}")
    return items[0]


def check(tensors: Sequence[Tensor]) -> None:
    """For all the tensors of one call."""
    is_on_cpu = True
    for tensor in tensors:
        if not tensor.is_cpu:
            check_device(tensor)
            is_on_cpu = False
        if tensor.layout is not torch.strided:
            raise ValueError(f"this call cannot take a tensor whose layout is {tensor.layout}")
    if not is_on_cpu and len(devices := {tensor.device for tensor in tensors}) > 1:
        raise ValueError(f"a call's tensors must be on one device, not {sorted(map(str, devices))}")


def check_device(tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"allfold takes only CPU and CUDA tensors, and this one is on {tensor.device}"
        )


class Staging:
    """Gives one call tensors that the core can use, and remembers what to copy back.

    On a device, inputs are copied on the current stream, which the call then comes after.
    """

    __slots__ = ("copies",)

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Tensor]] = []

    def input(self, tensor: Tensor) -> Tensor:
        return tensor if is_direct(tensor) else self.inputs([tensor]).view(tensor.shape)

    def output(self, tensor: Tensor) -> Tensor:
        return tensor if is_direct(tensor) else self.outputs([tensor]).view(tensor.shape)

    def in_place(self, tensor: Tensor, is_written: bool = True) -> Tensor:
        staged = self.input(tensor)
        if is_written and staged is not tensor:
            self.copies.append((tensor, staged))
        return staged

    def inputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """The tensors' elements, end to end."""
        flat, parts = _room_for(tensors)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor.detach())
        return flat

    def outputs(self, tensors: Sequence[Tensor]) -> Tensor:
        """Room for the tensors' elements, end to end."""
        flat, parts = _room_for(tensors)
        self.copies += zip(tensors, parts, strict=True)
        return flat

    def copy_back(self) -> None:
        """For a call that has ended, from any thread. Afterwards every stream sees the result."""
        if not self.copies:
            return
        copies, self.copies = self.copies, []
        stream = _streams.aside(copies[0])
        try:
            with _streams.using(stream):
                for tensor, staged in copies:
                    _copy_unseen(tensor, staged)
        finally:
            # The allocator knows nothing of this stream, so the tensors must outlive its work.
            if stream is not None:
                stream.synchronize()


def _copy_unseen(tensor: Tensor, staged: Tensor) -> None:
    """As for a call in place, autograd sees nothing, and the version stays as it is."""
    if is_wrapper(tensor) or tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(staged)
    else:
        tensor.data.copy_(staged)


def _room_for(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(
            f"the tensors of a list must have one dtype, not {sorted(map(str, dtypes))}"
        )
    counts = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=tensors[0].dtype, device=tensors[0].device)
    parts = flat.split_with_sizes(counts)
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
