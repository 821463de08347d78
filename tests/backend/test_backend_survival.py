"""Torch's own ways to go on after a loss."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, FileStore
from torch.distributed import distributed_c10d as c10d
from torch_ranks import needs_python_backends, on_ranks

import allfold
from forked import fork_ranks
from time_limits import CALL_TIMEOUT

KILLED = {0: -signal.SIGKILL}


def total():
    dist.all_reduce(data := torch.ones(1))
    return data.item()


@on_ranks(ends=KILLED)
def test_abort_hooks_get_error_and_shrink_group(rank):
    world, calls = dist.group.WORLD, []
    for hook_id in 1, 2:
        world.register_abort_hook(hook_id, lambda hook_id=hook_id: calls.append(hook_id))
    world.unregister_abort_hook(1)
    assert total() == 3 and world.get_error() == ErrorType.SUCCESS
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(allfold.DeadError):
            total()
    assert calls == [2] and world.get_error() == ErrorType.COMM_ERROR
    if torch.__version__ < "2.16":
        with pytest.raises(TypeError, match="does not support shrinking"):
            c10d.shrink_group([0])
        return
    c10d.shrink_group([0])
    assert (dist.get_rank(), dist.get_world_size(), total()) == (rank - 1, 2, 2)


@needs_python_backends
def test_reconfigure_drops_one_rank_and_adds_another(tmp_path):
    def be_rank(process):
        store = FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group(
            "allfold",
            store=store,
            rank=process % 3,
            world_size=3,
            timeout=CALL_TIMEOUT,
            enable_reconfigure=True,
        )
        with pytest.raises(allfold.AbortedError, match="until it is reconfigured"):
            total()
        store.set(f"handle {process}", c10d._get_reconfigure_handle())
        for epoch, members in enumerate([[0, 1, 2], [2, 1], [1, 3, 2]]):
            if process in members:
                handles = [store.get(f"handle {member}").decode() for member in members]
                c10d._reconfigure(epoch, handles).wait()
                assert dist.get_rank() == members.index(process)
                assert dist.get_world_size() == total() == len(members)
                if process == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(allfold.InvalidError, match="include this rank's"):
            c10d._reconfigure(9, ["another"])
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.supports_reconfigure
        with pytest.raises(allfold.InvalidError, match="uuid 1 has already been used"):
            c10d._reconfigure(1, [backend.get_reconfigure_handle()])
        assert total() == 3

    fork_ranks(be_rank, 4, KILLED)
