"""What a probe returns: the status of a message, or the message itself."""

from typing import Any

from allfold import _native, _pickling
from allfold._group_base import Array

_PICKLE = "pickle"

# NumPy's names for the element types, where they differ from those in error messages.
_NUMPY_NAMES = {"bf16": "bfloat16"} | {
    f"{kind[0]}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
}

# NumPy's types, by their codes.
_dtypes: dict[int, Any] = {}


def _dtype_of(message: _native.Message) -> Any:
    """NumPy's type for its elements, or else a name."""
    if (dtype := _dtypes.get(message.type_code)) is not None:
        return dtype
    name = _NUMPY_NAMES.get(message.type_name, message.type_name)
    if name == _PICKLE or not name.isidentifier():
        return name
    try:
        import numpy

        return _dtypes.setdefault(message.type_code, numpy.dtype(name))
    except (ImportError, TypeError):
        return name


def _allocate_array(message: _native.Message, dtype: Any, max_bytes: int | None) -> Array:
    import numpy

    _pickling.check_size(message.nbytes, max_bytes, "the message")
    if dtype is not None:
        dtype = numpy.dtype(dtype)
        return numpy.empty(message.nbytes // max(dtype.itemsize, 1), dtype)
    dtype = _dtype_of(message)
    if not isinstance(dtype, str):
        return numpy.empty(message.count, dtype)
    if dtype == _PICKLE:
        message.mismatch("recv_array()")
    raise ValueError(f"NumPy has no type for {dtype}, so pass the dtype")


def receive_array(message: _native.Message, dtype: Any, max_bytes: int | None) -> Array:
    try:
        array = _allocate_array(message, dtype, max_bytes)
    except (TypeError, ValueError) as cause:
        raise message.refusal("recv_array", cause) from None
    message.recv(array)
    return array


def receive_object(message: _native.Message, max_bytes: int | None) -> Any:
    if message.type_name != _PICKLE:
        message.mismatch("recv_object()")
    try:
        _pickling.check_size(size := message.nbytes, max_bytes)
    except (TypeError, ValueError) as cause:
        raise message.refusal("recv_object", cause) from None
    data = _pickling.allocate(size)
    message.recv_pickle(data)
    return _pickling.load_message(data)


class Status:
    """Describes a message that is waiting for its receive."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.Message) -> None:
        self._native = native

    @property
    def source(self) -> int:
        """The rank that sent it."""
        return self._native.source

    @property
    def tag(self) -> int:
        """The tag that it was sent with."""
        return self._native.tag

    @property
    def dtype(self) -> Any:
        """The NumPy dtype of its elements. If there is none it is a name, such as ``"pickle"`` for
        an object, or ``"bytes of type 1c03fa2"`` for records or strings."""
        return _dtype_of(self._native)

    @property
    def count(self) -> int:
        """The number of its elements. For an object, records or strings, that of its bytes."""
        return self._native.count

    @property
    def nbytes(self) -> int:
        """Its length in bytes."""
        return self._native.nbytes

    def __repr__(self) -> str:
        return f"<allfold.{type(self).__name__} {self._native}>"


class Message(Status):
    """A message that `Group.matched_probe` has set aside, so that no other call can see it.

    Receive it once, with any of its methods. After a refusal it can still be received.
    """

    __slots__ = ()

    def recv(self, data: Array) -> None:
        """Receives it into an array of exactly its type and length."""
        self._native.recv(data)

    def recv_array(self, dtype: Any = None, *, max_bytes: int | None = None) -> Array:
        """Receives it as `Group.recv_array` does."""
        return receive_array(self._native, dtype, max_bytes)

    def recv_object(self, *, max_bytes: int | None = None) -> Any:
        """Receives it as `Group.recv_object` does."""
        return receive_object(self._native, max_bytes)

    def release(self) -> None:
        """Puts it back among the waiting messages, unless it has been received. That also happens
        when this object is freed."""
        self._native.release()
