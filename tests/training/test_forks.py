"""A data loader's forked workers don't harm their parent, and can't use its groups."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from time_limits import CALL_TIMEOUT_S

from .models import (
    STEPS,
    assert_all_match,
    make_model,
    make_optimizer,
    own_batch,
    train,
    trained_alone,
    weights,
)


def from_workers(function, items):
    """A loader whose workers apply `function` to each item."""
    return DataLoader(
        items,
        batch_size=None,
        collate_fn=function,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=CALL_TIMEOUT_S,
    )


def train_from_workers():
    model = DistributedDataParallel(make_model())
    optimizer = make_optimizer(model)
    for epoch in [STEPS[:2], STEPS[2:]]:
        train(model, lambda batch: batch, optimizer, steps=from_workers(own_batch, epoch))
    return weights(model)


def test_training_with_new_workers_in_each_epoch(ranks):
    assert_all_match(ranks.run(2, train_from_workers), trained_alone())


def peer():
    return 1 - dist.get_rank()


def sum_of_ones():
    total = torch.ones(100_000)
    dist.all_reduce(total)
    return total.unique().tolist()


CALLS = [
    lambda: dist.all_reduce(torch.ones(3)),
    lambda: dist.all_reduce(torch.ones(3), async_op=True).wait(),
    lambda: dist.broadcast(torch.ones(3), 0),
    lambda: dist.all_gather_object([None, None], "word"),
    dist.barrier,
    lambda: dist.send(torch.ones(3), peer()),
    lambda: dist.recv(torch.ones(3), peer()),
]


def assert_refused_in_workers(calls):
    """The loader hands each worker's exception to the parent."""
    results = iter(from_workers(lambda call: call(), list(calls)))
    for _ in calls:
        with pytest.raises(dist.DistError, match="a forked child cannot"):
            next(results)
    assert list(results) == []


def call_from_workers():
    assert_refused_in_workers(CALLS)
    return sum_of_ones()


def test_calls_from_a_worker_raise(ranks):
    assert ranks.run(2, call_from_workers) == [[2], [2]]


def fork_during_a_call(spec):
    store = dist.FileStore(str(spec.folder / "store"))
    spec.join(store=store)
    total = torch.ones(100_000)
    if spec.rank == 1:
        store.wait(["workers have ended"])
    work = dist.all_reduce(total, async_op=True)
    if spec.rank == 0:
        assert_refused_in_workers([work.wait, work.wait])
        store.set("workers have ended", "")
    work.wait()
    dist.destroy_process_group()
    return total.unique().tolist()


def test_a_call_in_flight_survives_the_workers(ranks):
    assert ranks.run_unjoined(2, fork_during_a_call) == [[2], [2]]


def destroy_the_inherited_group(_):
    dist.destroy_process_group()
    gc.collect()
    return dist.is_initialized()


def destroy_in_workers():
    return list(from_workers(destroy_the_inherited_group, range(2))), sum_of_ones()


def test_a_worker_that_destroys_the_group_destroys_only_its_copy(ranks):
    assert ranks.run(2, destroy_in_workers) == [([False, False], [2])] * 2
