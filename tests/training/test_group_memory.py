"""With `use_group_memory`, training matches one process, and its calls are not staged."""

import os
import pickle
import signal
import time
import uuid
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import allfold
import allfold.torch

from .models import (
    WIDTH,
    assert_all_match,
    loss_of,
    make_optimizer,
    own_batch,
    sharded,
    train,
    trained_alone,
    weights,
    whole_batch,
)

can_move_buckets = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@pytest.fixture(autouse=True)
def only_on_allfold(backend):
    if backend != "allfold":
        pytest.skip("group memory is allfold's")


def wide_model():
    """Each block is larger than a cell."""
    torch.manual_seed(0)
    layers = lambda: (nn.Linear(WIDTH, 1001), nn.Tanh(), nn.Linear(1001, WIDTH))
    return nn.Sequential(*(nn.Sequential(*layers()) for _ in range(3)))


def group_memory():
    """The address range of each piece that this process has mapped, its peers' included."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    ends = [line.split()[0].split("-") for line in lines if "allfold-buffer" in line]
    return [range(int(start, 16), int(end, 16)) for start, end in ends]


def is_in_group_memory(tensor):
    return any(tensor.data_ptr() in piece for piece in group_memory())


def touched_bytes_of_others(own_addresses):
    """Of the peers' group memory. Only a call that uses it in place maps those pages here."""
    total, counts = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(part, 16) for part in first.split("-"))
            counts = "allfold-buffer" in line and not any(start <= a < end for a in own_addresses)
        elif first == "Rss:" and counts:
            total += int(rest[0]) << 10
    return total


def train_ddp(options):
    model = DistributedDataParallel(wide_model(), bucket_cap_mb=0.05, **options)
    allfold.torch.use_group_memory(model)
    allfold.torch.use_group_memory(model)
    train(model, own_batch)
    return model


def train_ddp_in_each_way():
    model = train_ddp({"gradient_as_bucket_view": True})
    touched = touched_bytes_of_others([p.grad.data_ptr() for p in model.parameters()])
    others = [train_ddp({}), train_ddp({"find_unused_parameters": True})]
    return touched, [weights(it) for it in (model, *others)]


def test_ddp(ranks):
    touched, results = zip(*ranks.run(3, train_ddp_in_each_way), strict=True)
    for by_rank in zip(*results, strict=True):
        assert_all_match(by_rank, trained_alone(wide_model()))
    assert all((count > 0) == can_move_buckets for count in touched)


def train_without_it():
    train(DistributedDataParallel(wide_model()), own_batch)
    train(sharded(wide_model()), own_batch)
    return group_memory()


def test_by_default_none_is_used(ranks):
    assert ranks.run(2, train_without_it) == [[], []]


def train_fsdp():
    backend, lent = dist.group.WORLD._get_backend(torch.device("cpu")), []
    allocate = backend.allocate_tensor

    def noting(*args, **kwargs):
        lent.append((tensor := allocate(*args, **kwargs)).data_ptr())
        return tensor

    backend.allocate_tensor = dist.group.WORLD.allocate_tensor = noting
    allfold.torch.use_group_memory(model := sharded(wide_model()))
    train(model, own_batch)
    dist.barrier()
    pieces = group_memory()
    ours = [piece for piece in pieces if any(address in piece for address in lent)]
    return len(lent), len(ours), touched_bytes_of_others(lent), weights(model)


def test_fsdp(ranks):
    results = ranks.run(2, train_fsdp)
    assert_all_match([result[-1] for result in results], trained_alone(wide_model()))
    for buffers, pieces, touched, _ in results:
        assert 0 < pieces <= buffers // 6
        assert touched > 0


def allocate(count):
    cpu = torch.device("cpu")
    return dist.group.WORLD._get_backend(cpu).allocate_tensor(count, dtype=torch.uint8, device=cpu)


def use_the_pool():
    if dist.get_rank() == 0:
        view = allocate(100_000)[5:]
        address = view.untyped_storage().data_ptr()
        assert allocate(100_000).data_ptr() != address
        del view
        assert allocate(90_000).data_ptr() == address
        assert not is_in_group_memory(allocate(1000))

        if (child := os.fork()) == 0:
            os._exit(is_in_group_memory(allocate(100_000)))
        assert os.waitpid(child, 0)[1] == 0

        for power in range(15, 24):
            [allocate(1 << power) for _ in range(2 << (23 - power) // 2)]
        assert sum(map(len, group_memory())) <= 2 * (2 << 23)
        many = [allocate(1 << 15) for _ in range(300)]
        assert is_in_group_memory(many[0]) and len(group_memory()) <= 256
    dist.barrier()


def test_the_pool_is_bounded_and_lends_nothing_twice(ranks):
    ranks.run(2, use_the_pool)


def train_across_hosts(spec):
    os.environ["ALLFOLD_LINK"] = "tcp"
    spec.join()
    allfold.torch.use_group_memory(model := sharded(wide_model()))
    train(model, own_batch)
    return weights(train_ddp({})), group_memory()


def test_none_is_used_across_hosts(ranks):
    results, pieces = zip(*ranks.run_unjoined(2, train_across_hosts), strict=True)
    assert_all_match(results, trained_alone(wide_model()))
    assert pieces == ([], [])


def train_until_the_peer_freezes(spec):
    spec.join()
    dist.broadcast_object_list(pids := [os.getpid()], 1)
    model = train_ddp({"gradient_as_bucket_view": True})
    if spec.rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    try:
        last = model.module[-1][-1].weight
        assert is_in_group_memory(last.grad)
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        while Path(f"/proc/{pids[0]}/stat").read_text().split()[2] != "T":
            time.sleep(0.01)
        with pytest.raises(RuntimeError, match="rank 1"):
            loss_of(model, own_batch(0)).backward()
        assert not is_in_group_memory(last.grad)
    finally:
        os.kill(pids[0], signal.SIGCONT)


@pytest.mark.skipif(not can_move_buckets, reason="this torch cannot move a bucket")
def test_a_bucket_that_a_frozen_peer_may_write_is_given_up(ranks):
    ranks.run_unjoined(2, train_until_the_peer_freezes)


def train_replicas(spec, job):
    os.environ.update(ALLFOLD_JOB=job, RANK=str(spec.rank), WORLD_SIZE="3")
    optimizer = make_optimizer(model := wide_model())
    replica = allfold.torch.Replica(model, optimizer, gradient_as_bucket_view=True)
    was_shared = {}

    def compute(ddp):
        allfold.torch.use_group_memory(ddp)
        if (spec.rank, replica.steps) == (2, 3):
            spec.result.write_bytes(pickle.dumps(None))
            os._exit(0)
        loss_of(ddp, own_batch(replica.steps)).backward()
        was_shared[replica.steps] = is_in_group_memory(model[0][0].weight.grad)

    while replica.steps < 6:
        replica.step(compute)
    return list(was_shared.values()), weights(model)


def test_a_replica_starts_with_fresh_buckets_after_a_loss(ranks):
    *survivors, _ = ranks.run_unjoined(3, train_replicas, uuid.uuid4().hex)
    train(alone := wide_model(), whole_batch, steps=range(6))
    assert_all_match([result for _, result in survivors], weights(alone))
    assert survivors[0][0] == [False, False, can_move_buckets] * 2


def sparse_model():
    torch.manual_seed(0)
    return nn.Embedding(4, 2, sparse=True)


def use_it_in_odd_ways():
    with pytest.raises(allfold.InvalidError, match="DistributedDataParallel or fully_shard"):
        allfold.torch.use_group_memory(wide_model())

    allfold.torch.use_group_memory(model := DistributedDataParallel(sparse_model()))
    model(torch.tensor([0, 1 + dist.get_rank()])).sum().backward()
    assert model.module.weight.grad.to_dense()[:, 0].tolist() == [1, 0.5, 0.5, 0]

    allfold.torch.use_group_memory(model := DistributedDataParallel(wide_model()))
    with Join([model]):
        train(model, own_batch, make_optimizer(model), range(4 + dist.get_rank()))
    uneven = weights(model)
    with (
        pytest.raises(RuntimeError, match="divide_by_initial_world_size"),
        Join([model], divide_by_initial_world_size=False),
    ):
        train(model, own_batch)
    return uneven


def test_sparse_gradients_uneven_inputs_and_refusals(ranks):
    torch.testing.assert_close(*ranks.run(2, use_it_in_odd_ways), rtol=0, atol=0)
