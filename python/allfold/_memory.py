"""Group memory as a Python buffer."""

import math
import operator
from collections.abc import Iterable
from typing import Any

from allfold import _native
from allfold._errors import InvalidError

# What a memoryview can hold.
_FORMATS = {
    "bool": "?",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
    "float32": "f",
    "float64": "d",
}


def lengths(shape: int | Iterable[int]) -> tuple[int, ...]:
    axes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(length < 0 for length in axes):
        raise InvalidError(f"the shape {axes} has a negative length")
    return axes


def allocate(group: _native.Group, size: int) -> memoryview:
    """Zeroed bytes, which stay mapped while any view of them lives."""
    memory = group.alloc(size)
    return view(memory.address, size, memory)


def view(address: int, size: int, owner: object) -> memoryview:
    """It keeps `owner` alive, which must keep the bytes mapped."""
    import ctypes

    buffer: Any = (ctypes.c_ubyte * size).from_address(address)
    buffer.owner = owner
    return memoryview(buffer).cast("B") if size else memoryview(bytearray())


def array(group: _native.Group, shape: int | Iterable[int], dtype: Any) -> Any:
    axes = lengths(shape)
    try:
        import numpy
    except ImportError:
        return _memoryview(group, axes, dtype)
    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise InvalidError("group memory cannot hold Python objects")
    return numpy.ndarray(axes, dtype, allocate(group, math.prod(axes) * dtype.itemsize))


def _memoryview(group: _native.Group, axes: tuple[int, ...], dtype: str) -> Any:
    import struct

    if dtype not in _FORMATS:
        raise InvalidError(f"without NumPy, the dtype must be one of {', '.join(_FORMATS)}")
    code: Any = _FORMATS[dtype]
    flat = allocate(group, math.prod(axes) * struct.calcsize(code))
    return flat.cast(code, axes) if flat else flat.cast(code)
