"""One of two ranks that call the array API on CUDA memory."""

import contextlib

import numpy as np
from cuda_arrays import CUDA, Array, ExchangedArray, keep_stream_busy

import allfold

LENGTH = 5000


@contextlib.contextmanager
def raises(kind, words):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_calls(group, kind):
    rank, peer = group.rank, 1 - group.rank
    data, whole = kind.empty(LENGTH, step=2), kind.empty(2 * LENGTH)
    keep_stream_busy(0.1)
    group.all_reduce(data.fill(rank + 1))
    assert data.read() == [3, rank + 1] * LENGTH

    keep_stream_busy(0.1)
    group.all_gather(data.fill(rank + 5), out=whole, async_op=True).wait()
    assert whole.read() == [5] * LENGTH + [6] * LENGTH

    keep_stream_busy(0.1)
    sending = group.send(data.fill(rank + 7), peer, async_op=True)
    group.recv(on_host := np.zeros(LENGTH, np.float32), peer)
    sending.wait()
    assert on_host.tolist() == [peer + 7] * LENGTH

    for length in 10, LENGTH:
        out = kind.empty(length)
        keep_stream_busy(0.05)
        group.sendrecv(kind.empty(length).fill(rank + 9), peer, out, peer)
        assert out.read() == [peer + 9] * length

        sending = group.send(out, peer, async_op=True)
        group.matched_probe().recv(back := kind.empty(length))
        sending.wait()
        assert back.read() == [rank + 9] * length

    with raises(allfold.InvalidError, "the output on the host"):
        group.all_reduce(data, out=on_host)
    with raises(allfold.InvalidError, "a scan takes only host memory"):
        group.scan(data)
    with raises(allfold.DeviceError, "99"):
        group.all_reduce(kind(data.address, 1, device=(CUDA, 99)))


group = allfold.Group.from_env(timeout=120)
check_calls(group, Array)
check_calls(group, ExchangedArray)
with raises(allfold.MismatchError, "on cuda"):
    group.all_reduce(Array.empty(4).fill(1) if group.rank else np.ones(4, np.float32))
print("passed")
