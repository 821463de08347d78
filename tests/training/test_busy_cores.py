"""The backend needs no core of its own, so OpenMP may have them all."""

import os
import threading
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .models import assert_all_match, make_model, own_batch, train, trained_alone, weights


@contextmanager
def openmp_on_every_core():
    started, done = threading.Event(), threading.Event()

    def multiply():
        torch.set_num_threads(max(2, len(os.sched_getaffinity(0))))
        matrix = torch.ones(512, 512)
        while not done.is_set():
            torch.mm(matrix, matrix)
            started.set()

    thread = threading.Thread(target=multiply, daemon=True)
    thread.start()
    started.wait()
    yield
    done.set()
    thread.join()


def train_beside_openmp(spec, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    spec.join()
    with openmp_on_every_core():
        for length in [1, 1000, 1_000_000]:
            total = torch.ones(length)
            for _ in range(10):
                dist.all_reduce(total)
                dist.all_reduce(total, async_op=True).wait()
            assert (total == 2**20).all(), total
        model = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
        train(model, own_batch)
    dist.destroy_process_group()
    return weights(model)


@pytest.mark.parametrize("cores", [1, 2])
def test_training_while_openmp_occupies_every_core(ranks, cores):
    assert_all_match(ranks.run_unjoined(2, train_beside_openmp, cores), trained_alone())


PAUSE_S = 0.5


def blocking_call():
    dist.all_reduce(torch.ones(1))


def async_call():
    dist.all_reduce(torch.ones(1), async_op=True).wait()


def call_with_a_future():
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()


def cpu_seconds_around_a_pause(call):
    """Rank 0 idles through the pause, and rank 1 waits for it inside the call."""
    call()
    before = time.process_time()
    if dist.get_rank() == 0:
        time.sleep(PAUSE_S)
    call()
    return time.process_time() - before


@pytest.mark.parametrize("call", [blocking_call, async_call, call_with_a_future])
def test_no_thread_spins_while_a_rank_idles_or_waits(ranks, call):
    assert max(ranks.run(2, cpu_seconds_around_a_pause, call)) < PAUSE_S / 4
