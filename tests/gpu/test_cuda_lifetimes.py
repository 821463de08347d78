"""Ways to form a group for CUDA tensors, and ways in which it ends."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpu_ranks import DEVICE, DEVICE_MODULE, IS_CUDA, Job, keep_stream_busy, on
from torch.distributed.device_mesh import init_device_mesh

import allfold

TWO = Job(2)


def assert_sums(size, group=None):
    dist.all_reduce(data := torch.ones(1000, device=DEVICE), group=group)
    assert data.tolist() == [size] * 1000


def drives_a_gpu():
    links = (link.resolve() for link in Path("/proc/self/fd").iterdir() if link.exists())
    return any(str(link).startswith("/dev/nvidia") for link in links)


@on(Job(2, "untouched"))
def test_a_cpu_program_does_not_start_cuda(rank, size):
    was_driving = drives_a_gpu()
    dist.barrier()
    dist.all_gather_object([None] * size, rank)
    dist.all_gather([torch.zeros(1)] * size, torch.ones(1), async_op=True).get_future().wait()
    dist.barrier(dist.new_group())
    assert drives_a_gpu() == was_driving
    # Torch itself asks the driver whether there is a GPU here.
    dist.barrier(init_device_mesh("cpu", (size,)).get_group())
    assert not torch.cuda.is_initialized()
    assert not (IS_CUDA and torch._C._cuda_hasPrimaryContext(0))


@on(TWO, backend=f"{DEVICE.type}:allfold")
def test_a_group_for_one_kind_of_device(rank, size):
    assert_sums(size)
    dist.all_gather_object(everyone := [None] * size, rank)
    assert everyone == list(range(size))


@on(TWO, device_id=DEVICE if IS_CUDA else None)
def test_a_device_id(rank, size):
    assert_sums(size)
    dist.barrier()
    alone = dist.new_group([1])
    if rank == 1:
        assert_sums(1, alone)
    mesh = init_device_mesh(DEVICE.type, (1, size), mesh_dim_names=("outer", "inner"))
    assert_sums(size, mesh.get_group("inner"))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")
@on(Job(1), backend="cpu:allfold,cuda:nccl", needs_cuda=True)
def test_a_mixed_group_keeps_nccl(rank, size):
    assert_sums(size)
    assert "nccl" in dist.group.WORLD._get_backend(DEVICE).name()


@on(TWO, needs_cuda=True)
def test_a_call_on_two_devices_is_refused(rank, size):
    with pytest.raises(allfold.InvalidError, match="on one device"):
        dist.all_gather_into_tensor(torch.zeros(size), torch.ones(1, device=DEVICE))
    assert_sums(size)


@on(TWO, needs_cuda=True)
def test_ranks_on_the_cpu_and_on_cuda_are_a_mismatch(rank, size):
    with pytest.raises(allfold.MismatchError, match="on cuda"):
        dist.all_reduce(torch.ones(1000, device=DEVICE if rank else "cpu"))


@on(TWO, needs_cuda=True)
def test_a_graph_cannot_capture_a_call(rank, size):
    assert_sums(size)
    data = torch.ones(10, device=DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        data.add_(1)
        with pytest.raises(allfold.InvalidError, match="(?i)captur"):
            dist.all_reduce(data)
    assert_sums(size)


@on(TWO)
def test_a_forked_child_gets_an_error_and_does_no_harm(rank, size):
    assert_sums(size)
    kept = torch.ones(10, device=DEVICE)
    keep_stream_busy(0.2)
    future = dist.all_reduce(torch.ones(1000, device=DEVICE), async_op=True).get_future()
    dist.all_reduce(torch.ones(1000, device=DEVICE), async_op=True).get_future()
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(allfold.Error, match="fork"):
                dist.all_reduce(kept)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert future.wait()[0].tolist() == [size] * 1000


@on(Job(2, "killed"), Job(4, "killed"), dying=1)
def test_a_killed_rank_is_named_and_the_streams_drain(rank, size):
    data = torch.ones(8 << 20, device=DEVICE)
    dist.all_reduce(data)
    with pytest.raises(allfold.DeadError, match="rank 1") as raised:
        works = [dist.all_reduce(data, async_op=True) for _ in range(5 if rank == 1 else 10)]
        if rank == 1:
            works[1].wait()
            os.kill(os.getpid(), signal.SIGKILL)
        works[-1].wait()
    assert list(raised.value.ranks) == [1]
    DEVICE_MODULE.synchronize()
    assert torch.ones(1000, device=DEVICE).sum() == 1000


@on(Job(2, "exit"))
def test_a_program_may_end_with_calls_in_flight(rank, size):
    program = Path(__file__).with_name("exit_with_calls_in_flight.py")
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(store := [Path(folder, "store").as_uri()])
        command = [sys.executable, program, *map(str, [DEVICE, *store, rank, size])]
        ended = subprocess.run(command, check=False, capture_output=True, text=True, timeout=25)
        dist.barrier()
    assert (ended.returncode, ended.stdout) == (0, "sum 4.0\n"), ended
    assert "allfold" not in ended.stderr, ended
