"""Turns an object into bytes for another rank, and back.

An object travels as a *stream* and any number of *buffers*. The stream is its pickle. The buffers
are the memory of the large arrays inside it, which pickle's protocol 5 leaves where it is. So the
receiver gets the stream, calls `room_for_buffers`, receives into that room, and calls `loads`.

If there are buffers, the stream goes on after the pickle with their lengths, and then their count.
"""

import os
import pickle
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from allfold._errors import InvalidError

Bytes: TypeAlias = bytes | bytearray | memoryview

# A smaller array is copied into the stream, which takes less time than moving it by itself.
_LEAST_BUFFER_BYTES = 32 << 10

# Of the buffers within one message.
_ALIGNMENT = 64

_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

# A count never ends with the byte that ends a pickle.
_NUMBER = struct.Struct("<Q")
_STOP = ord(pickle.STOP)


class Pickled(NamedTuple):
    stream: bytes
    buffers: list[memoryview]
    """Flat bytes, which are the object's own memory."""


def dumps(obj: object) -> Pickled:
    """Raises whatever pickling the object raises."""
    buffers: list[memoryview] = []
    stream = pickle.dumps(obj, 5, buffer_callback=lambda it: _stays_in_stream(it, buffers))
    return Pickled(stream + _table_of(buffers) if buffers else stream, buffers)


def _stays_in_stream(buffer: pickle.PickleBuffer, buffers: list[memoryview]) -> bool:
    view = buffer.raw()
    if view.nbytes < _LEAST_BUFFER_BYTES:
        return True
    buffers.append(view)
    return False


def _table_of(buffers: list[memoryview]) -> bytes:
    return struct.pack(f"<{len(buffers) + 1}Q", *map(len, buffers), len(buffers))


def loads(stream: Bytes, buffers: Sequence[Bytes] = ()) -> Any:
    """The object's large arrays use the memory of `buffers`. It can run any code of the sender's."""
    return pickle.loads(stream, buffers=buffers)


def dump_message(obj: object) -> bytes | list[Bytes]:
    """One message that holds all of an object. If there are buffers, it is a list of parts: each
    buffer with its padding, and then the stream."""
    buffers: list[memoryview] = []
    stream = pickle.dumps(obj, 5, buffer_callback=lambda it: _stays_in_stream(it, buffers))
    if not buffers:
        return stream
    parts: list[Bytes] = []
    for buffer in buffers:
        parts += (buffer, bytes(-len(buffer) % _ALIGNMENT))
    return [*parts, stream, _table_of(buffers)]


def load_message(message: Bytes) -> Any:
    """The object in a message from `dump_message`. Its large arrays stay in that memory."""
    if message[-1] == _STOP:
        return pickle.loads(message)
    view, buffers, start = memoryview(message), [], 0
    for length in buffer_lengths(view):
        buffers.append(view[start : start + length])
        start += length + -length % _ALIGNMENT
    return loads(view[start:], buffers)


def buffer_lengths(stream: Bytes) -> tuple[int, ...]:
    """The bytes in each of the buffers that go with a stream."""
    if stream[-1:] == pickle.STOP:
        return ()
    table_end = len(stream) - _NUMBER.size
    count = _NUMBER.unpack_from(stream, table_end)[0] if table_end > 0 else 0
    if not 0 < count * _NUMBER.size < table_end:
        raise InvalidError("the message is not a pickled object")
    return struct.unpack_from(f"<{count}Q", stream, table_end - count * _NUMBER.size)


def room_for_buffers(stream: Bytes, max_bytes: int | None = None) -> list[memoryview]:
    """Memory to receive a stream's buffers into, if the whole object passes `check_size`."""
    lengths = buffer_lengths(stream)
    check_size(len(stream) + sum(lengths), max_bytes)
    return [allocate(length) for length in lengths]


def check_size(size: int, max_bytes: int | None = None, what: str = "the pickled data") -> None:
    """Refuses a size above `max_bytes`, or above this machine's memory."""
    if max_bytes is not None and size > max_bytes:
        raise InvalidError(f"{what} has {size} bytes, but max_bytes is {max_bytes}")
    if size > _MEMORY_BYTES:
        raise InvalidError(f"{what} has {size} bytes, but this machine's memory is {_MEMORY_BYTES}")


def allocate(size: int) -> memoryview:
    """Writable bytes with any contents. Call `check_size` first, if a peer has given the size."""
    # NumPy does not spend a pass on zeroing them.
    numpy = sys.modules.get("numpy") if size >= _LEAST_BUFFER_BYTES else None
    return memoryview(bytearray(size) if numpy is None else numpy.empty(size, "uint8"))
