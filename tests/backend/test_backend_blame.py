"""Which rank an error names, when a process has one number in the job and another in a group."""

import os
from typing import Any

import pytest
import torch.distributed as dist
from torch_ranks import new_group, on_ranks

import allfold


@on_ranks(4, ends={3: 9})
def test_a_death_in_a_mesh_gives_the_global_rank(rank: int) -> None:
    rows: Any = [new_group([0, 1]), new_group([2, 3])]
    columns: Any = [new_group([0, 2]), new_group([1, 3])]
    dist.barrier()
    if rank == 3:
        os._exit(9)
    with pytest.raises(allfold.DeadError, match=r"rank 1 \(job rank 3, host .*\) died") as caught:
        dist.barrier(rows[rank // 2])
        dist.barrier(columns[rank % 2])
    # Rank 0 shares no group of the mesh with rank 3, and fails only once rank 2 has gone.
    assert caught.value.ranks == ([] if rank == 0 else [1])
