"""Leaving a group while an exception is on its way."""

import time

import numpy as np
import pytest

import allfold
from forked import on_array_ranks


@on_array_ranks(2)
def test_shutdown_is_prompt_and_quiet_under_an_exception(group):
    if group.rank == 1:
        with pytest.raises(allfold.AbortedError) as caught:
            group.recv(np.ones(1), 0)
        assert caught.value.ranks == [0]
        return
    started = time.monotonic()
    with pytest.raises(ZeroDivisionError):
        try:
            group.all_reduce(np.ones(1), async_op=True)
            raise ZeroDivisionError
        finally:
            group.shutdown()
    assert time.monotonic() - started < 15
