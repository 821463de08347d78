"""The PowerSGD hook over several buckets matches Gloo.

For each bucket the hook makes three calls, two of them from the callbacks of futures. Unless the
backend orders those against the next bucket's calls, timing decides what each rank calls next.
"""

import functools
import time

import pytest
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from .models import assert_all_match, make_model, own_batch, train, weights
from .ranks import Ranks


def one_bucket_at_a_time(state, bucket):
    """Gloo doesn't order the calls, so the reference waits for each bucket."""
    future = powerSGD_hook(state, bucket)
    future.wait()
    return future


def with_rank_0_slow(state, bucket):
    """Rank 0 reaches a bucket after the callbacks of the one before, and the others before them."""
    if dist.get_rank() == 0:
        time.sleep(0.01)
    return powerSGD_hook(state, bucket)


def train_compressed(hook):
    buckets = set()

    def counting_hook(state, bucket):
        buckets.add(bucket.index())
        return hook(state, bucket)

    state = PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    model = DistributedDataParallel(make_model(), bucket_cap_mb=0.002)
    model.register_comm_hook(state, counting_hook)
    train(model, own_batch, steps=range(8))

    compression_rate, *_ = state.compression_stats()
    assert compression_rate > 2, compression_rate
    assert len(buckets) >= 3, buckets
    return weights(model)


GROUPS_KEPT_TO_THE_END = []


def train_on_gloo():
    # If a callback drops the last reference to a Gloo group, its thread joins itself and aborts.
    GROUPS_KEPT_TO_THE_END.append(dist.group.WORLD)
    return train_compressed(one_bucket_at_a_time)


@functools.cache
def trained_on_gloo(size):
    return Ranks("gloo").run(size, train_on_gloo)[0]


@pytest.mark.parametrize("hook", [powerSGD_hook, with_rank_0_slow, one_bucket_at_a_time])
@pytest.mark.parametrize("size", [2, 3])
def test_several_buckets(ranks, size, hook):
    assert_all_match(ranks.run(size, train_compressed, hook), trained_on_gloo(size))
