"""Making groups: what they cost, group memory, and standing in for Gloo."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_ranks import new_group, on_ranks

import allfold.torch
from time_limits import JOB_TIMEOUT_S


def threads_and_descriptors() -> tuple[int, int]:
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


@on_ranks(2)
def test_a_hundred_subgroups_share_threads_and_descriptors(rank: int) -> None:
    threads, descriptors = threads_and_descriptors()
    for group in [new_group() for _ in range(100)]:
        work: Any = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert work.get_future().wait()[0] == 2
    threads_after, descriptors_after = threads_and_descriptors()
    # A few threads for callbacks, which all groups share, and a descriptor that is being sent.
    assert threads_after <= threads + 6 and descriptors_after <= descriptors + 2


@on_ranks()
def test_a_store_serves_again_with_groups_of_other_sizes(rank: int) -> None:
    store = dist.distributed_c10d._get_default_store()
    for ranks in [0, 1], [0, 1, 2], [1, 2]:
        dist.destroy_process_group()
        dist.init_process_group("allfold", store=store, rank=rank, world_size=3)
        group = new_group(ranks)
        if rank in ranks:
            dist.all_reduce(count := torch.ones(1), group=group)
            assert count == len(ranks)


@on_ranks(2)
def test_groups_that_are_made_in_another_order_do_not_pair(rank: int) -> None:
    with pytest.raises(allfold.MismatchError, match=r'(?s)"dp".*"tp"|"tp".*"dp"'):
        dist.new_group(group_desc=["dp", "tp"][rank])


@on_ranks()
def test_ranks_that_list_other_members_are_a_mismatch(rank: int) -> None:
    lists = [[0, 1], [0, 1, 2], [0, 1, 2]]
    with pytest.raises(allfold.MismatchError, match="different members") as caught:
        new_group(lists[rank])
    assert "lists [0, 1]" in str(caught.value) and "lists [0, 1, 2]" in str(caught.value)
    assert caught.value.ranks == [1 if rank == 0 else 0]
    # Ranks that do not list each other may differ, as on Gloo.
    dist.all_reduce(count := torch.ones(1), group=new_group([0] if rank == 0 else [1, 2]))
    assert count == min(rank + 1, 2)
    # Torch tells the backend nothing on a rank that leaves itself out.
    if rank == 0:
        with pytest.raises(allfold.LateError):
            dist.new_group([0, 1], timedelta(seconds=0.3))
    else:
        new_group([2])
    dist.barrier()


@on_ranks(2)
def test_ranks_of_different_jobs_do_not_pair_through_one_store(rank: int) -> None:
    store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    os.environ.pop("ALLFOLD_JOB", None)
    own = str(7 + rank)
    srun = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": own}
    both_ids = "SLURM_JOB_ID=7.*SLURM_JOB_ID=8"
    with mock.patch.dict(os.environ, srun), pytest.raises(allfold.MismatchError, match=both_ids):
        dist.init_process_group("allfold", store=store, rank=rank, world_size=2)
    launch_of_one = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    renumbered = {"RANK": str(rank), "WORLD_SIZE": "2", "ROLE_WORLD_SIZE": "1"}
    for one_job in [
        srun | {"ALLFOLD_JOB": "one"},
        {"SLURM_JOB_ID": own},
        srun | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": own},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1", "PMIX_NAMESPACE": own},
        launch_of_one | {"ALLFOLD_JOB": own},
        renumbered | {"TORCHELASTIC_RUN_ID": own},
    ]:
        with mock.patch.dict(os.environ, one_job):
            dist.init_process_group("allfold", store=store, rank=rank, world_size=2)
        # A subgroup may have the size of a launch by chance.
        with mock.patch.dict(os.environ, srun):
            new_group([0, 1])
        dist.destroy_process_group()


@on_ranks(2)
def test_group_memory_outlives_its_group(rank: int) -> None:
    data = allfold.torch.empty((300, 1000), dtype=torch.bfloat16).fill_(rank + 1)
    dist.all_reduce(data)
    dist.destroy_process_group()
    assert data.shape == (300, 1000) and (data == 3).all()


@on_ranks(1, backend="gloo")
def test_what_cannot_be_served_says_so(rank: int) -> None:
    with pytest.raises(allfold.InvalidError, match="backend is not allfold"):
        allfold.torch.empty(1)
    with pytest.raises(allfold.InvalidError, match="only CPU and CUDA tensors"):
        dist.new_group(backend="xpu:allfold")
    if torch.__version__ < "2.16":
        with pytest.raises(allfold.InvalidError, match="from torch 2.16"):
            dist.new_group(backend="cpu:allfold,cuda:gloo")


@on_ranks(2)
def test_the_array_api_takes_tensors_whose_memory_is_plain(rank: int) -> None:
    dist.broadcast_object_list(job := [f"test-{os.getpid()}"])
    group = allfold.Group(rank, 2, job[0])
    group.all_reduce(data := torch.ones(4, dtype=torch.bfloat16))
    assert data.tolist() == [2] * 4
    freed = torch.ones(100_000)[50_000:]
    freed.untyped_storage().resize_(0)
    for tensor in torch.tensor([1j]).conj(), torch.ones(1, device="meta"), freed:
        with pytest.raises(allfold.InvalidError):
            group.all_reduce(tensor)


PROGRAM = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=0, world_size=1)
dist.monitored_barrier()
groups = [dist.group.WORLD, dist.new_group()]
print(dist.get_backend(), *(group.name() for group in groups))
"""


@pytest.mark.parametrize(("value", "served_by"), [("1", "allfold"), ("0", "gloo")])
def test_gloo_is_replaced_only_on_request(tmp_path: Path, value: str, served_by: str) -> None:
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "store")]
    environment = os.environ | {"ALLFOLD_REPLACE_GLOO": value}
    output = subprocess.check_output(command, env=environment, text=True, timeout=JOB_TIMEOUT_S)
    assert output.splitlines()[-1].split() == ["gloo", *[served_by] * 2]


@on_ranks(1, backend="gloo")
def test_a_word_is_not_taken_for_a_request_to_replace_gloo(rank: int) -> None:
    os.environ["ALLFOLD_REPLACE_GLOO"] = "no"
    with pytest.raises(allfold.InvalidError, match='ALLFOLD_REPLACE_GLOO="no" is not valid'):
        new_group()


@pytest.mark.parametrize(
    "ask", [allfold.torch.replace_gloo, lambda: os.environ.update(ALLFOLD_REPLACE_GLOO="1")]
)
def test_a_running_program_may_replace_gloo_and_is_told(ask: Any, capfd: Any) -> None:
    @on_ranks(2, backend="gloo")
    def run(rank: int) -> None:
        ask()
        groups = [dist.new_group(backend="gloo") for _ in range(2)]
        assert not allfold.torch.is_in_use() and all(map(allfold.torch.is_in_use, groups))

    run()
    assert capfd.readouterr().err.count("allfold: Gloo is replaced") == 1


WITHOUT_PLUG_INS = """
import sys, torch, torch.distributed as dist
if torch.__version__ < "2.16":
    import allfold.torch
dist.init_process_group("allfold", init_method="file://" + sys.argv[1], rank=0, world_size=1)
dist.all_reduce(torch.ones(1), group=dist.new_group())
dist.all_reduce(torch.ones(1))
import allfold.torch
print(allfold.torch.is_in_use())
"""


def test_the_backend_serves_where_torch_loads_no_plug_ins(tmp_path: Path) -> None:
    command = [sys.executable, "-c", WITHOUT_PLUG_INS, str(tmp_path / "store")]
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=JOB_TIMEOUT_S)
    assert output.split() == ["True"]
