"""Copies for what the core cannot use in place: conjugate and negative views, wrapper subclasses,
lists whose tensors overlap, and on a GPU all lists and tensors with too many axes."""

import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from allfold.torch import _streams
from allfold.torch._tensors import is_wrapper


class Staging:
    """Gives one call flat tensors that the core can use, and remembers what to copy back."""

    def __init__(self) -> None:
        self._copies: list[tuple[Tensor, Sequence[Tensor], int]] = []
        self._failure: Exception | None = None
        # A signal handler's call may come here while its own thread is copying.
        self._copying = threading.RLock()

    def add(self, tensors: Sequence[Tensor], rows: int, is_read: bool, is_written: bool) -> Tensor:
        """Each tensor is cut into `rows` pieces. The flat one has the first piece of each, then the
        second, and so on. On a device it is filled on the current stream, which the call follows."""
        flat = _flat_buffer_for(tensors)
        for part, tensor in _parts(flat, tensors, rows) if is_read else []:
            if rows == 1:
                part.view(tensor.shape).copy_(tensor.detach())
            else:
                part.copy_(tensor.detach().reshape(part.shape))
        if is_written:
            self._copies.append((flat, tensors, rows))
        return flat

    def copy_back(self) -> None:
        """For a call that has ended, from any thread. Afterwards every stream sees the result."""
        with self._copying:
            copies, self._copies = self._copies, []
            try:
                for copy in copies:
                    _unpack(*copy)
            except Exception as failure:
                self._failure = failure
        if self._failure is not None:
            raise self._failure


def _unpack(flat: Tensor, tensors: Sequence[Tensor], rows: int) -> None:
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
