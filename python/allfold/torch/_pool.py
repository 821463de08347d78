"""Group memory for buffers that a program asks for anew in every step, as FSDP2 does."""

import os
import threading
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from allfold import _memory, _native
from allfold._errors import Error

LEAST_BYTES = 32 << 10
"""The core copies a smaller tensor wherever it lies."""
# Each is a mapping in every rank of the host.
_MOST_BLOCKS = 256


def is_worthwhile(group: _native.Group, size: int) -> bool:
    """Whether a call on `size` bytes is faster for their being in group memory."""
    return size >= LEAST_BYTES and group.size > 1 and group.is_on_one_host


class _Block(NamedTuple):
    memory: _native.Memory
    size: int


class _BlockOwner:
    """Returns a block to the pool when its tensor's storage is freed, which any thread may do."""

    def __init__(self, block: _Block, idle: deque[_Block]) -> None:
        self._block, self._idle = block, idle

    def __del__(self) -> None:
        self._idle.append(self._block)


class Pool:
    """Lends blocks whose sizes are powers of two. Only the pages that were touched take memory.

    It holds at most twice what was ever lent at once.
    """

    def __init__(self, group: _native.Group) -> None:
        self._group = group
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: deque[_Block] | None = deque()
        self._blocks = self._bytes = self._most_lent_bytes = 0

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        """In private memory if group memory gains nothing, or there is none to be had."""
        size = count * dtype.itemsize
        # A forked child would be handed the very bytes that its parent is.
        if is_worthwhile(self._group, size) and os.getpid() == self._pid:
            with self._lock:
                idle = self._idle
                block = None if idle is None else self._take(1 << (size - 1).bit_length(), idle)
            if block is not None and idle is not None:
                view = _memory.view(block.memory.address, size, _BlockOwner(block, idle))
                return torch.frombuffer(view, dtype=dtype)
        return torch.empty(count, dtype=dtype, device="cpu")

    def close(self) -> None:
        """Frees the idle blocks."""
        self._idle = None

    def _take(self, size: int, idle: deque[_Block]) -> _Block | None:
        """Other threads may append to `idle` meanwhile."""
        blocks = list(idle)
        lent_bytes = self._bytes - sum(block.size for block in blocks) + size
        self._most_lent_bytes = max(self._most_lent_bytes, lent_bytes)
        for block in reversed(blocks):
            if block.size == size and not block.memory.is_borrowed:
                idle.remove(block)
                return block
        while idle and (
            self._blocks == _MOST_BLOCKS or self._bytes + size > 2 * self._most_lent_bytes
        ):
            self._blocks -= 1
            self._bytes -= idle.popleft().size
        if self._blocks == _MOST_BLOCKS:
            return None
        try:
            block = _Block(self._group.alloc(size), size)
        except Error:
            return None
        self._blocks += 1
        self._bytes += size
        return block
