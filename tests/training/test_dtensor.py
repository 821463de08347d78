"""DTensor and tensor parallelism match one process."""

from itertools import product

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from .models import (
    assert_all_match,
    make_model,
    sharded,
    share,
    tensor_parallel,
    train,
    trained_alone,
    weights,
    whole_batch,
    world_mesh,
)

PLACEMENTS = [Replicate(), Shard(0), Shard(1)]


def matrix(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def move_between_all_placements(mesh_shape, shape):
    mesh = init_device_mesh("cpu", mesh_shape)
    layouts = list(product(PLACEMENTS, repeat=mesh.ndim))
    # Only rank 0's values may count.
    source = matrix(shape, seed=mesh.get_rank())
    return [
        distribute_tensor(source.clone(), mesh, before).redistribute(mesh, after).full_tensor()
        for before, after in product(layouts, layouts)
    ]


@pytest.mark.parametrize(
    ("size", "mesh_shape", "shape"),
    [
        pytest.param(2, (2,), (4, 6), id="even"),
        pytest.param(3, (3,), (7, 5), id="uneven"),
        pytest.param(3, (3,), (2, 1), id="empty shards"),
        pytest.param(4, (2, 2), (5, 7), id="two dimensions"),
    ],
)
def test_redistribution(ranks, size, mesh_shape, shape):
    results = ranks.run(size, move_between_all_placements, mesh_shape, shape)
    assert_all_match(results, [matrix(shape)] * len(PLACEMENTS) ** (2 * len(mesh_shape)))


def resolve_partial_values():
    mesh = world_mesh()
    own = matrix((7, 5), seed=mesh.get_rank())
    return [
        DTensor.from_local(own, mesh, [Partial(op)]).redistribute(mesh, [placement]).full_tensor()
        for op in ["sum", "avg", "max", "min"]
        for placement in PLACEMENTS
    ]


def test_partial_values(ranks):
    stack = torch.stack([matrix((7, 5), seed=rank) for rank in range(3)])
    reduced = [stack.sum(0), stack.mean(0), stack.amax(0), stack.amin(0)]
    expected = [tensor for tensor in reduced for _ in PLACEMENTS]
    assert_all_match(ranks.run(3, resolve_partial_values), expected)


def train_tensor_parallel():
    model = tensor_parallel(make_model(), world_mesh())
    train(model, whole_batch)
    return weights(model)


@pytest.mark.parametrize("size", [2, 4])
def test_tensor_parallel_training(ranks, size):
    assert_all_match(ranks.run(size, train_tensor_parallel), trained_alone())


def train_tensor_and_data_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = sharded(tensor_parallel(make_model(), mesh["tensor"]), mesh["data"])
    train(model, lambda step: [share(rows, mesh.get_group("data")) for rows in whole_batch(step)])
    return weights(model)


def test_tensor_parallel_inside_fsdp(ranks):
    assert_all_match(ranks.run(4, train_tensor_and_data_parallel), trained_alone())
