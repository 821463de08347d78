"""Which tensors a call reads and writes, and whether something else has touched them."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from allfold import _native
from allfold._errors import ConflictError
from allfold.torch._staging import is_wrapper


class Uses:
    def __init__(self, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        self.tensors = [*reads, *writes]
        self._first_write = len(reads)
        self._versions: list[tuple[Tensor, int, object]] = []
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
        for tensor in self.tensors:
            if is_wrapper(tensor):
                continue
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version, _layout(tensor)))
            if tensor.numel():
                storage = tensor.untyped_storage()
                self._storages.append((storage, storage.data_ptr()))

    def was_written(self) -> bool:
        """Whether torch has written to one of the tensors, or resized its storage, since `note_versions`.

        Views share a version, so it is proof only for a tensor that covers its storage. It also
        counts changes of shape, which are excused for the tensor itself. Another view's leave no
        trace. Python kernels on those operations would see them, but then C++ threads anywhere in
        the process need the GIL, and deadlock under an extension that holds it.
        """
        for storage, address in self._storages:
            if storage.data_ptr() != address:
                return True
        for tensor, version, layout in self._versions:
            if (
                tensor._version != version
                and _layout(tensor) == layout
                and _covers_its_storage(tensor)
            ):
                return True
        return False


def refuse_overlaps(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """For a coalesced call, whose entries run in no set order: each reads one tensor or none, and
    writes as many as the others do. None may touch what another writes."""
    each = len(writes) // len(reads) if reads else 1
    uses = [(tensor, entry, False) for entry, tensor in enumerate(reads)]
    uses += [(tensor, index // each, True) for index, tensor in enumerate(writes)]
    uses = [use for use in uses if use[0].numel() and not is_wrapper(use[0])]
    uses.sort(key=lambda use: use[0].data_ptr())
    reaching: list[tuple[int, Tensor, int, bool]] = []
    for tensor, entry, is_written in uses:
        start = tensor.data_ptr()
        reaching = [earlier for earlier in reaching if earlier[0] > start]
        for _, other, its_entry, it_is_written in reaching:
            if entry != its_entry and (is_written or it_is_written) and _alias(tensor, other):
                first, second = sorted([entry, its_entry])
                raise ConflictError(f"entries {first} and {second} of the list overlap in memory")
        reaching.append((start + _extent(tensor), tensor, entry, is_written))


def _extent(tensor: Tensor) -> int:
    """From its first byte to past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize


def _alias(*tensors: Tensor) -> bool:
    first, second = (_native.Region(_without_lazy_signs(tensor)) for tensor in tensors)
    return first.aliases(second)


def _without_lazy_signs(tensor: Tensor) -> Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


def _layout(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _covers_its_storage(tensor: Tensor) -> bool:
    storage, base = tensor.untyped_storage(), tensor._base
    if base is not None and base.untyped_storage().data_ptr() != storage.data_ptr():
        return False
    step = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != step:
            return False
        step *= length
    return 0 < tensor.nbytes == storage.nbytes()
