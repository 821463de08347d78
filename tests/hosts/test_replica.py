"""DDP on two hosts loses rank 0's, goes on by its launcher's word, and takes in a replacement."""

import os
import time

import torch.distributed as dist

from allfold.torch import Replica
from training.models import assert_all_match, loss_of, own_batch
from training.ranks import RankSpec
from training.test_survival import die, run_to_the_end, state_after, state_of, training

from .cluster import SECRET

KILLED_AT, STEPS = 2, 6


def be_replica(spec, hosts):
    is_newcomer = spec.rank == 2
    hosts[spec.rank % 2].enter()
    os.environ.update(SECRET, RANK=str(spec.rank % 2), WORLD_SIZE="2")
    os.environ["ALLFOLD_STORE"] = f"{hosts[is_newcomer].address}:29400"
    if is_newcomer:
        os.environ["ALLFOLD_JOIN"] = "1"
        while not (spec.folder / "welcome").exists():
            time.sleep(0.01)
    asked, sizes = [], []

    def has_died(process):
        """The launcher takes its time."""
        asked.append(process.pid)
        return len(asked) > 1 and (spec.folder / f"death-of-{process.pid}").exists()

    def compute(ddp):
        if spec.rank == 0 and replica.steps == KILLED_AT:
            (spec.folder / f"death-of-{os.getpid()}").touch()
            model[1].up.weight.register_hook(die)
        loss_of(ddp, own_batch(replica.steps)).backward()
        return dist.get_world_size()

    model, optimizer, scheduler = training(spec.rank)
    replica = Replica(model, optimizer, scheduler, has_died=has_died, bucket_cap_mb=0.002)
    while replica.steps < STEPS or dist.get_world_size() < 2:
        sizes.append(replica.step(compute))
        scheduler.step()
        if dist.get_world_size() < 2:
            (spec.folder / "welcome").touch()
            time.sleep(0.1)
    dist.destroy_process_group()
    return state_of(model), replica.steps, sizes


def test_every_step_is_applied_once(cluster):
    specs = [RankSpec("allfold", rank, 2, cluster.folder) for rank in range(3)]
    states, steps, sizes = zip(*run_to_the_end(specs, be_replica, cluster.hosts), strict=True)
    assert steps[0] == steps[1] == len(sizes[0])
    assert sizes[0][:3] == [2, 2, 1] and set(sizes[1]) == {2}
    assert specs[1].log.read_text().count("there is no quorum without rank 0") == 1
    assert_all_match(states, state_after(steps[0]))
