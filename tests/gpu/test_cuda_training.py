"""Training on a GPU ends as it does in one process."""

import torch
import torch._dynamo
import torch.distributed as dist
from gpu_ranks import DEVICE, DEVICE_MODULE, Job, keep_stream_busy, on
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from training import models

DDP, SHARDED = [Job(2, "ddp"), Job(4, "ddp")], [Job(2, "sharded"), Job(4, "sharded")]
TINY_BUCKETS = {"bucket_cap_mb": 0.002}


def make_model(seed=0):
    return models.make_model(seed).to(DEVICE)


def slowed(model):
    """The host runs ahead of the device, as it does with a real model."""

    def slow_down(module, inputs, output):
        keep_stream_busy(0.001)
        output.register_hook(lambda _: keep_stream_busy(0.002))

    for block in model:
        block.register_forward_hook(slow_down)
    return model


def whole_batch(step):
    return [tensor.to(DEVICE) for tensor in models.whole_batch(step)]


def own_batch(step):
    return [models.share(tensor) for tensor in whole_batch(step)]


def assert_all_match(model, expected=None, tolerance=1e-5):
    own = [weight.cpu() for weight in models.weights(model)]
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
    for theirs in everyone:
        torch.testing.assert_close(theirs, own, rtol=0, atol=0)
    expected = expected or models.trained_alone(make_model(), whole_batch)
    torch.testing.assert_close(own, expected, rtol=0, atol=tolerance, check_device=False)


def trained_with_ddp(hook=None, state=None, steps=models.STEPS, **options):
    model = DistributedDataParallel(slowed(make_model(dist.get_rank())), **TINY_BUCKETS, **options)
    if hook:
        model.register_comm_hook(state, hook)
    models.train(model, own_batch, steps=steps)
    return model


@on(*DDP)
def test_ddp(rank, size):
    assert_all_match(trained_with_ddp())
    assert_all_match(trained_with_ddp(gradient_as_bucket_view=True, find_unused_parameters=True))


@on(*DDP)
def test_ddp_on_a_side_stream(rank, size):
    with DEVICE_MODULE.stream(DEVICE_MODULE.Stream()):
        assert_all_match(trained_with_ddp(static_graph=True))


@on(*DDP)
def test_ddp_with_hooks(rank, size):
    assert_all_match(trained_with_ddp(default_hooks.allreduce_hook))
    assert_all_match(trained_with_ddp(default_hooks.fp16_compress_hook), tolerance=1e-3)


@on(*DDP)
def test_powersgd_matches_a_run_in_which_nothing_overlaps(rank, size):
    def one_step_at_a_time(state, bucket):
        DEVICE_MODULE.synchronize()
        future = powerSGD_hook(state, bucket)
        future.wait()
        DEVICE_MODULE.synchronize()
        return future

    def trained(hook):
        state = PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
        model = trained_with_ddp(hook, state, range(5))
        assert state.compression_stats()[0] > 2
        return model

    assert_all_match(trained(powerSGD_hook), models.weights(trained(one_step_at_a_time)))


@on(DDP[0])
def test_ddp_with_sparse_gradients(rank, size):
    def trained(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in models.STEPS:
            optimizer.zero_grad()
            model(rows.to(DEVICE) + step).square().mean().backward()
            optimizer.step()
        return model

    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(20, 4, sparse=True).to(DEVICE)

    rows = torch.tensor([0, 1, 5, 5, 9, 1])
    model = trained(DistributedDataParallel(embedding()), models.share(rows))
    assert_all_match(model, models.weights(trained(embedding(), rows)))


def mesh_of(*shape):
    DEVICE_MODULE.set_device(DEVICE)
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


@on(*SHARDED)
def test_fsdp(rank, size):
    model = models.sharded(slowed(make_model()), mesh_of(size))
    models.train(model, own_batch)
    assert_all_match(model)


@on(*SHARDED)
def test_fsdp_with_async_calls_and_prefetching(rank, size):
    model = models.sharded(slowed(make_model()), mesh_of(size))
    model._set_unshard_async_op(True)
    for index, block in enumerate(model):
        block.set_modules_to_forward_prefetch(list(model)[index + 1 : index + 3])
    models.train(model, own_batch)
    assert_all_match(model)


@on(SHARDED[1])
def test_hybrid_sharding(rank, size):
    model = models.sharded(slowed(make_model()), mesh_of(2, 2))
    models.train(model, own_batch)
    assert_all_match(model)


@on(*SHARDED)
def test_tensor_parallel(rank, size):
    model = models.tensor_parallel(make_model(), mesh_of(size))
    # Torch's fused steps do not take a mix of DTensors and plain ones.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    models.train(model, whole_batch, optimizer)
    assert_all_match(model)


@on(*SHARDED)
def test_dtensor_moves_between_placements(rank, size):
    whole = torch.arange(8.0 * 12, device=DEVICE).view(8, 12)
    tensor = distribute_tensor(whole, mesh_of(size), [Shard(0)])
    for placement in Shard(1), Replicate(), Shard(0):
        tensor = tensor.redistribute(placements=[placement])
        assert torch.equal(tensor.full_tensor(), whole)


@on(*SHARDED)
def test_functional_collectives(rank, size):
    world, ops = dist.group.WORLD, torch.ops._c10d_functional
    ranks = torch.arange(size, device=DEVICE, dtype=torch.float32)
    keep_stream_busy(0.02)
    own = torch.full((size,), float(rank), device=DEVICE)
    out = torch.empty(size * size, device=DEVICE)
    ops.wait_tensor(ops.all_gather_into_tensor_out(own, size, world.group_name, out=out))
    for actual, expected in [
        (out, ranks.repeat_interleave(size)),
        (functional.all_gather_tensor(own, 0, world), ranks.repeat_interleave(size)),
        (functional.all_reduce(own, "sum", world), ranks.sum().expand(size)),
        (functional.reduce_scatter_tensor(own, "max", 0, world), ranks[-1:]),
        (functional.all_to_all_single(own, None, None, world), ranks),
        (functional.broadcast(own, 1, world), torch.ones_like(own)),
    ]:
        assert torch.equal(actual + 0, expected)
    columns = torch.ops._dtensor.shard_dim_alltoall(own[None], 0, 1, world.group_name)
    assert torch.equal(columns, ranks[:, None])
