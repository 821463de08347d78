"""DistributedDataParallel matches one process."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from .models import (
    BATCH,
    STEPS,
    WIDTH,
    assert_all_match,
    loss_of,
    make_model,
    make_optimizer,
    own_batch,
    share,
    train,
    trained_alone,
    weights,
    whole_batch,
)

SMALL_BUCKETS = {"bucket_cap_mb": 0.001}


def train_ddp(options):
    # Each rank starts from other weights, so that DDP has to broadcast rank 0's.
    model = DistributedDataParallel(make_model(seed=dist.get_rank()), **options)
    train(model, own_batch)
    return weights(model)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        pytest.param(1, {}, id="one rank"),
        pytest.param(2, {}, id="defaults"),
        pytest.param(3, SMALL_BUCKETS, id="several buckets"),
        pytest.param(4, {**SMALL_BUCKETS, "gradient_as_bucket_view": True}, id="bucket views"),
        pytest.param(2, {**SMALL_BUCKETS, "static_graph": True}, id="static graph"),
    ],
)
def test_training(ranks, size, options):
    assert_all_match(ranks.run(size, train_ddp, options), trained_alone())


def model_with_an_unused_layer():
    model = make_model()
    model[1].unused = nn.Linear(3, 3)
    return model


def train_with_an_unused_layer():
    model = model_with_an_unused_layer()
    train(DistributedDataParallel(model, find_unused_parameters=True, **SMALL_BUCKETS), own_batch)
    return weights(model)


def test_unused_parameters(ranks):
    expected = trained_alone(model_with_an_unused_layer())
    assert_all_match(ranks.run(3, train_with_an_unused_layer), expected)


def train_in_two_halves():
    model = DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    for step in STEPS:
        first, second = zip(*(tensor.chunk(2) for tensor in own_batch(step)), strict=True)
        optimizer.zero_grad()
        with model.no_sync():
            (loss_of(model, first) / 2).backward()
        (loss_of(model, second) / 2).backward()
        optimizer.step()
    return weights(model)


def test_gradient_accumulation(ranks):
    assert_all_match(ranks.run(2, train_in_two_halves), trained_alone())


def embedding_model(sparse):
    layers = make_model()
    return nn.Sequential(nn.Embedding(20, WIDTH, sparse=sparse), layers)


def token_batch(step):
    tokens = torch.randint(20, (BATCH,), generator=torch.Generator().manual_seed(step))
    return tokens, whole_batch(step)[1]


def train_sparse_embedding():
    model = DistributedDataParallel(embedding_model(sparse=True))
    train(model, lambda step: map(share, token_batch(step)))
    return weights(model)


def test_sparse_gradients(ranks):
    expected = trained_alone(embedding_model(sparse=False), token_batch)
    assert_all_match(ranks.run(3, train_sparse_embedding), expected)


def train_until_own_data_ends():
    model = DistributedDataParallel(make_model(), **SMALL_BUCKETS)
    with model.join(divide_by_initial_world_size=False):
        train(model, own_batch, steps=STEPS if dist.get_rank() == 1 else STEPS[:2])
    return weights(model)


def test_a_rank_runs_out_of_data(ranks):
    def batches(step):
        return [rows if step < 2 else rows.chunk(2)[1] for rows in whole_batch(step)]

    assert_all_match(ranks.run(2, train_until_own_data_ends), trained_alone(batches=batches))


def train_with_sharded_optimizer():
    model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    train(model, own_batch, optimizer)
    return weights(model)


def test_sharded_optimizer(ranks):
    assert_all_match(ranks.run(3, train_with_sharded_optimizer), trained_alone())


def train_with_hook(hook):
    model = DistributedDataParallel(make_model(), **SMALL_BUCKETS)
    model.register_comm_hook(None, hook)
    train(model, own_batch)
    return weights(model)


def test_all_reduce_hook(ranks):
    assert_all_match(ranks.run(3, train_with_hook, default_hooks.allreduce_hook), trained_alone())


def test_half_precision_hook(ranks):
    first, second = ranks.run(2, train_with_hook, default_hooks.fp16_compress_hook)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, trained_alone(), rtol=0, atol=1e-3)
