"""A tiny array library over the CUDA driver, with both ways in which DLPack tells of a stream."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint64, c_void_p

import numpy as np

CUDA = 2
NON_BLOCKING = 1
FLOAT32 = 2 | 32 << 8 | 1 << 16
# A capsule only points to its name.
TENSOR_NAME, API_NAME = b"dltensor", b"dlpack_exchange_api"

new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """`DLTensor`."""

    _fields_ = [
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    assert getattr(driver(), name)(*arguments) == 0, name


def made_by(name, *arguments):
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


@functools.cache
def stream():
    """All of this library's work goes here."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    return made_by("cuStreamCreate", NON_BLOCKING)


def keep_stream_busy(seconds):
    call("cuLaunchHostFunc", stream(), ctypes.CDLL(None).usleep, c_void_p(int(seconds * 1e6)))


class Array:
    """Offers `__dlpack__`, as CuPy does. `step` is the stride of its one axis."""

    def __init__(self, address, length, step=1, device=(CUDA, 0)):
        self.device, self.bytes = device, c_size_t(4 * length * step)
        self.address, self.axis = address, ((c_int64 * 1)(length), (c_int64 * 1)(step))
        self.tensor = Tensor(address.value, device, 1, FLOAT32, *self.axis)

    @classmethod
    def empty(cls, length, step=1):
        stream()
        array = cls(made_by("cuMemAlloc_v2", c_size_t(4 * length * step)), length, step)
        array.pinned = made_by("cuMemHostAlloc", array.bytes, 0)
        floats = ctypes.cast(array.pinned, POINTER(ctypes.c_float))
        array.on_host = np.ctypeslib.as_array(floats, (length * step,))
        return array

    def fill(self, value):
        """Only queues that. It covers the gaps too."""
        self.on_host[:] = value
        call("cuMemcpyAsync", self.address, self.pinned, self.bytes, stream())
        return self

    def read(self):
        call("cuMemcpyAsync", self.pinned, self.address, self.bytes, stream())
        call("cuStreamSynchronize", stream())
        return self.on_host.tolist()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None):
        _make_wait(stream)
        return new_capsule(ctypes.addressof(self.tensor), TENSOR_NAME, None)


def _make_wait(theirs):
    event = made_by("cuEventCreate", 0)
    call("cuEventRecord", event, stream())
    call("cuStreamWaitEvent", c_void_p(theirs), event, 0)
    call("cuEventDestroy_v2", event)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, POINTER(Tensor))
def _describe(array, out):
    out[0] = array.tensor
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, c_int32, c_int32, POINTER(c_void_p))
def _current_stream(device_type, device_id, out):
    out[0] = stream().value
    return 0


# The version, 1.0; four entries that are not needed; and two functions.
_API = (c_void_p * 7)(
    1, *[0] * 4, *(ctypes.cast(f, c_void_p) for f in (_describe, _current_stream))
)


class ExchangedArray(Array):
    """Offers only the exchange API, which torch uses."""

    __dlpack__ = None
    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(_API), API_NAME, None)
