"""Which tensors a call reads and writes, and whether something else has touched them."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from allfold import _native
from allfold.torch._staging import is_wrapper


class Uses:
    def __init__(self, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        self.tensors = [*reads, *writes]
        self._first_write = len(reads)
        self._marks: list[tuple[Tensor, int, object]] = []
        self._storages: list[tuple[torch.UntypedStorage, int]] = []

    @cached_property
    def _regions(self) -> list[tuple[_native.Region, bool]]:
        """Each with whether it is written."""
        return [
            (_native.Region(_without_lazy_signs(tensor)), index >= self._first_write)
            for index, tensor in enumerate(self.tensors)
            if not is_wrapper(tensor)
        ]

    @cached_property
    def wrappers(self) -> list[tuple[Tensor, bool]]:
        """The tensors whose memory is not known, each with whether it is written."""
        return [
            (tensor, index >= self._first_write)
            for index, tensor in enumerate(self.tensors)
            if is_wrapper(tensor)
        ]

    def conflicts_with(self, other: "Uses") -> bool:
        return any(
            (we_write or they_write) and ours.aliases(theirs)
            for ours, we_write in self._regions
            for theirs, they_write in other._regions
        ) or any(
            (we_write or they_write) and ours is theirs
            for ours, we_write in self.wrappers
            for theirs, they_write in other.wrappers
        )

    def may_conflict_with(self, other: "Uses") -> bool:
        return bool(self.wrappers or other.wrappers) or self.conflicts_with(other)

    def note_versions(self) -> None:
        self._marks = [
            (tensor, tensor._version, _place(tensor))
            for tensor in self.tensors
            if not (is_wrapper(tensor) or tensor.is_inference())
        ]
        storages = (t.untyped_storage() for t in self.tensors if t.numel() and not is_wrapper(t))
        self._storages = [(storage, storage.data_ptr()) for storage in storages]

    def was_written(self) -> bool:
        """Whether torch has written to one of the tensors, or resized its storage, since `note_versions`.

        Views share a version, so it tells only for a tensor that has no neighbours. It also
        counts changes of shape, which are excused for the tensor itself. Another view's leave no
        trace. Python kernels on those operations would see them, but then C++ threads anywhere in
        the process need the GIL, and deadlock under an extension that holds it.
        """
        if any(storage.data_ptr() != address for storage, address in self._storages):
            return True
        return any(
            tensor._version != version and _place(tensor) == place and _has_no_neighbours(tensor)
            for tensor, version, place in self._marks
        )


def _without_lazy_signs(tensor: Tensor) -> Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _has_no_neighbours(tensor: Tensor) -> bool:
    storage, base = tensor.untyped_storage(), tensor._base
    if base is not None and base.untyped_storage().data_ptr() != storage.data_ptr():
        return False
    step = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != step:
            return False
        step *= length
    return 0 < tensor.nbytes == storage.nbytes()
