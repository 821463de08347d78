"""FSDP2 matches one process."""

import math

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from .models import (
    STEPS,
    assert_all_match,
    loss_of,
    make_model,
    make_optimizer,
    own_batch,
    sharded,
    train,
    trained_alone,
    weights,
    whole_batch,
)


def train_sharded(mesh_shape, options):
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    model = sharded(make_model(), mesh, **options)
    train(model, own_batch)
    return weights(model)


@pytest.mark.parametrize(
    ("mesh_shape", "options"),
    [
        pytest.param((2,), {}, id="even shards"),
        pytest.param((3,), {}, id="uneven shards"),
        pytest.param((2,), {"reshard_after_forward": False}, id="kept after forward"),
        pytest.param((2, 2), {}, id="hybrid 2x2"),
        pytest.param((2, 3), {}, id="hybrid 2x3"),
    ],
)
def test_training(ranks, mesh_shape, options):
    results = ranks.run(math.prod(mesh_shape), train_sharded, mesh_shape, options)
    assert_all_match(results, trained_alone())


def test_gradients_reduced_in_bf16(ranks):
    policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.bfloat16)
    first, second = ranks.run(2, train_sharded, (2,), {"mp_policy": policy})
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, trained_alone(), rtol=0, atol=3e-3)


def train_clipped(model, batches):
    optimizer = make_optimizer(model)
    for step in STEPS:
        optimizer.zero_grad()
        loss_of(model, batches(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
        optimizer.step()
    return weights(model)


def train_sharded_and_clipped():
    return train_clipped(sharded(make_model()), own_batch)


def test_clipping_by_the_norm_of_all_shards(ranks):
    expected = train_clipped(make_model(), whole_batch)
    assert_all_match(ranks.run(3, train_sharded_and_clipped), expected)
