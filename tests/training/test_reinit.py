"""A store that has served one group serves the next: no rank reads a stale key."""

import time

import pytest
import torch
import torch.distributed as dist

SIZE = 3
LIVES = 4


def sum_of_ranks(group=None):
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total, group=group)
    return total.item()


def open_store(spec, port):
    if port is None:
        return dist.FileStore(str(spec.folder / "store"))
    return dist.TCPStore("127.0.0.1", port)


@pytest.fixture(params=["file", "tcp"])
def port(request):
    """Where a store listens that outlives the ranks, as torchrun's does. None for a file."""
    if request.param == "file":
        yield None
    else:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True)
        yield server.port


def live_several_times(spec, port):
    store = open_store(spec, port)
    for life in range(LIVES):
        # While one rank is late, its keys from the life before are the only ones to find.
        if life % SIZE == spec.rank:
            time.sleep(0.1)
        spec.join(store=store)
        pair = dist.new_group([0, 2])
        assert sum_of_ranks() == 6
        assert spec.rank == 1 or sum_of_ranks(pair) == 4
        dist.destroy_process_group()


def test_init_destroy_and_init_again(ranks, port):
    ranks.run_unjoined(SIZE, live_several_times, port)


def remake_subgroups():
    for life in range(LIVES):
        if life % SIZE == dist.get_rank():
            time.sleep(0.1)
        group = dist.new_group(use_local_synchronization=True)
        assert sum_of_ranks(group) == 6
        dist.destroy_process_group(group)


def test_a_subgroup_is_destroyed_and_made_again(ranks):
    ranks.run(SIZE, remake_subgroups)


def live_once(spec, port, late_rank):
    if spec.rank == late_rank:
        time.sleep(0.1)
    spec.join(store=open_store(spec, port))
    total = sum_of_ranks()
    dist.destroy_process_group()
    return total


@pytest.mark.parametrize("port", ["tcp"], indirect=True)
def test_new_processes_of_another_number_use_the_same_store(ranks, port):
    for size, late_rank in [(3, 0), (2, 0), (3, 2), (4, 1)]:
        totals = ranks.run_unjoined(size, live_once, port, late_rank)
        assert totals == [size * (size + 1) // 2] * size
