"""Copies for what the core cannot use in place: lists, lazy signs, wrapper subclasses, and CUDA
tensors with too many strided axes."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from allfold import _native
from allfold.torch import _streams

_T = TypeVar("_T")

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PLAIN_TYPE_SET = frozenset(PLAIN_TYPES)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its elements may lie elsewhere than its storage says."""
    kind = type(tensor)
    return kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_direct(tensor: Tensor) -> bool:
    if is_wrapper(tensor) or tensor.is_neg() or tensor.is_conj():
        return False
    return tensor.is_cpu or tensor.dim() <= _native.MOST_CUDA_AXES or tensor.is_contiguous()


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

    Several tensors lie end to end in a flat one. With `rows`, each is first cut into so many
    pieces, and the flat one has the first piece of each, then the second, and so on.

    On a device, inputs are copied on the current stream, which the call then comes after.
    """

    __slots__ = ("copies",)

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Sequence[Tensor], int]] = []

    def input(self, tensor: Tensor) -> Tensor:
        return tensor if is_direct(tensor) else self.inputs([tensor]).view(tensor.shape)

    def output(self, tensor: Tensor) -> Tensor:
        return tensor if is_direct(tensor) else self.outputs([tensor]).view(tensor.shape)

    def in_place(self, tensor: Tensor, is_written: bool = True) -> Tensor:
        if is_direct(tensor):
            return tensor
        flat = self.all_in_place([tensor]) if is_written else self.inputs([tensor])
        return flat.view(tensor.shape)

    def inputs(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        flat = _flat_buffer_for(tensors)
        if not (_are_plain(tensors) and _native.pack(flat, tensors, rows)):
            for part, tensor in _parts(flat, tensors, rows):
                if rows == 1:
                    part.view(tensor.shape).copy_(tensor.detach())
                else:
                    part.copy_(tensor.detach().reshape(part.shape))
        return flat

    def outputs(self, tensors: Sequence[Tensor], rows: int = 1) -> Tensor:
        flat = _flat_buffer_for(tensors)
        self.copies.append((flat, list(tensors), rows))
        return flat

    def all_in_place(self, tensors: Sequence[Tensor]) -> Tensor:
        flat = self.inputs(tensors)
        self.copies.append((flat, list(tensors), 1))
        return flat

    def copy_back(self) -> None:
        """For a call that has ended, from any thread. Afterwards every stream sees the result."""
        copies, self.copies = self.copies, []
        for flat, tensors, rows in copies:
            if not (_are_plain(tensors) and _native.unpack(flat, tensors, rows)):
                _unpack_in_torch(flat, tensors, rows)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return tensors[0].is_cpu and _PLAIN_TYPE_SET.issuperset(map(type, tensors))


def _unpack_in_torch(flat: Tensor, tensors: Sequence[Tensor], rows: int) -> None:
    stream = _streams.side_stream([flat])
    try:
        with _streams.using(stream):
            for part, tensor in _parts(flat, tensors, rows):
                _copy_untracked(tensor, part.reshape(tensor.shape))
    finally:
        # The allocator knows nothing of this stream, so the tensors must outlive its work.
        if stream is not None:
            stream.synchronize()


def _copy_untracked(tensor: Tensor, staged: Tensor) -> None:
    """As for a call in place, autograd sees nothing, and the version stays as it is."""
    if is_wrapper(tensor) or tensor.is_inference():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(staged)
    else:
        tensor.data.copy_(staged)


def _flat_buffer_for(tensors: Sequence[Tensor]) -> Tensor:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) != 1:
        raise ValueError(
            f"the tensors of a list must have one dtype, not {sorted(map(str, dtypes))}"
        )
    count = sum([tensor.numel() for tensor in tensors])
    return torch.empty(count, dtype=tensors[0].dtype, device=tensors[0].device)


def _parts(flat: Tensor, tensors: Sequence[Tensor], rows: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor's columns of `flat`, and the tensor."""
    widths = [tensor.numel() // rows for tensor in tensors]
    return zip(flat.view(rows, sum(widths)).split_with_sizes(widths, 1), tensors, strict=True)
