"""torchrun on two nodes."""

import sys

import torch

from training.models import assert_all_match, trained_alone

from .cluster import HERE, SECRET, finish

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]


def test_ddp_matches_one_process(cluster):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29500", "--rdzv-id=test"]
    program = ["-m", "hosts.ddp_rank", "allfold", cluster.folder]
    command = [*TORCHRUN, "--nproc-per-node=2", *rendezvous, *program]
    env = {"PYTHONPATH": str(HERE.parent)}
    finish(*(cluster.start(host, *command, env=env) for host in range(2)))
    results = [torch.load(cluster.folder / f"weights-{rank}") for rank in range(4)]
    assert_all_match(results, trained_alone())


def test_array_ranks_on_unequal_nodes_need_only_a_secret(cluster):
    def start(host):
        node = [f"--node-rank={host}", f"--nproc-per-node={host + 1}"]
        master = ["--master-addr=host0", "--master-port=29500"]
        program = [HERE / "array_rank.py", cluster.folder]
        return cluster.start(host, *TORCHRUN, *node, *master, *program, env=SECRET)

    finish(start(0), start(1))
    cluster.assert_one_job([0, 1, 1])
