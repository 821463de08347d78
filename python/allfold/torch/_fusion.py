"""Which tensors of a coalesced call share one exchange.

That depends only on what the ranks must agree on anyway, so ranks that agree make the same calls.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

# For a larger tensor, copying it in and out costs more than an exchange of its own.
_SMALL_BYTES = 32 << 10
# So that the copies stay in the cache.
_BATCH_BYTES = 256 << 10

_T = TypeVar("_T")
_Form = tuple[torch.Size, torch.dtype]


class Batch(NamedTuple):
    indices: list[int]
    shape: tuple[int, int]
    """For the ranks to compare. It stands for the indices and shapes of the batch's tensors."""

    def among(self, items: Sequence[_T]) -> list[_T]:
        return [items[index] for index in self.indices]


def batches(owns: Sequence[Tensor], ranks: int = 1, are_even: bool = True) -> Sequence[Batch]:
    """For a call that moves `ranks` blocks like each of `owns`.

    Unless those are even, each tensor goes alone, so that the core checks it or refuses it.
    """
    return _batches(tuple([(own.shape, own.dtype) for own in owns]), ranks, are_even)


def fit(owns: Sequence[Tensor], wholes: Sequence[Tensor], ranks: int) -> bool:
    """Whether each whole has a block like its own for each rank."""
    expected = [(own.numel() * ranks, own.dtype) for own in owns]
    return expected == [(whole.numel(), whole.dtype) for whole in wholes]


def lists_fit(owns: Sequence[Tensor], lists: Sequence[Sequence[Tensor]], ranks: int) -> bool:
    """The same where each whole is a list of blocks."""
    return all(
        len(blocks) == ranks
        and (blocks[0].numel(), blocks[0].dtype) == (own.numel(), own.dtype)
        and len({(block.shape, block.dtype) for block in blocks}) == 1
        for own, blocks in zip(owns, lists, strict=True)
    )


# A program repeats its calls, and working this out costs more than fusing saves.
@functools.lru_cache(maxsize=256)
def _batches(forms: tuple[_Form, ...], ranks: int, are_even: bool) -> Sequence[Batch]:
    made: list[list[int]] = []
    unfilled: dict[torch.dtype, tuple[list[int], int]] = {}
    for index, (shape, dtype) in enumerate(forms):
        size = shape.numel() * dtype.itemsize * ranks
        if size > _SMALL_BYTES or not are_even:
            made.append([index])
            continue
        indices, room = unfilled.get(dtype, ([], -1))
        if size > room:
            made.append(indices := [])
            room = _BATCH_BYTES
        indices.append(index)
        unfilled[dtype] = indices, room - size
    return [Batch(indices, _digest({it: forms[it][0] for it in indices})) for indices in made]


def _digest(shapes: dict[int, torch.Size]) -> tuple[int, int]:
    """As for a single tensor, axes of length one do not count, nor does an empty tensor's shape."""
    axes = {at: [n for n in it if n != 1] if it.numel() else [0] for at, it in shapes.items()}
    digest = hashlib.blake2b(repr(axes).encode(), digest_size=7).digest()
    # The first length is too long for an error to show, so it says that this is a hash.
    return 1 << 60, 2 + int.from_bytes(digest, "little")
