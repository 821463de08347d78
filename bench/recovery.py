"""Times recovery from SIGKILL on 4 ranks: allfold's `Replica` against a restart by torchrun.

Usage: python bench/recovery.py [--runs 5]
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 4
ALLFOLD_RUN = ["allfold", "run", "-n", str(RANKS), "--restarts", "1", "--", sys.executable]
TORCHRUN = [
    "torch.distributed.run",
    "--standalone",
    f"--nproc-per-node={RANKS}",
    "--max-restarts=1",
]
LAUNCHERS = {"allfold": ALLFOLD_RUN, "gloo": TORCHRUN}
LABELS = {"allfold": "allfold.torch.Replica", "gloo": "torchrun restart, Gloo"}


def record_time(file: Path) -> None:
    file.write_text(str(time.monotonic()))


def kill_rank_1(folder: Path) -> None:
    if os.environ["RANK"] == "1":
        time.sleep(0.5)
        record_time(folder / "killed")
        os.kill(os.getpid(), signal.SIGKILL)


def run_rank(backend: str, folder: Path) -> None:
    """Rank 1 dies between two steps of DDP. The others note when the next has been all-reduced."""
    import allfold.torch
    import torch
    import torch.distributed as dist

    def compute(ddp: torch.nn.Module) -> None:
        ddp(torch.ones(1, 8)).sum().backward()
        if (folder / "killed").exists():
            record_time(folder / f"done-{os.getpid()}")

    torch.set_num_threads(1)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    if backend == "allfold":
        if "ALLFOLD_JOIN" in os.environ:
            return
        replica = allfold.torch.Replica(model, optimizer)
        replica.step(compute)
        kill_rank_1(folder)
        replica.step(compute)
    else:
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group(
            backend,
            init_method=(folder / f"store-{attempt}").as_uri(),
            rank=int(os.environ["RANK"]),
            world_size=RANKS,
        )
        compute(ddp := torch.nn.parallel.DistributedDataParallel(model))
        if attempt == "0":
            kill_rank_1(folder)
            compute(ddp)
    dist.destroy_process_group()


def measure(backend: str) -> float:
    """In seconds, until the last rank has finished."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            *LAUNCHERS[backend],
            __file__,
            "--run-rank",
            backend,
            folder,
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        ends = [float(file.read_text()) for file in Path(folder).glob("done-*")]
        if len(ends) < RANKS - 1:
            sys.exit(f"{LABELS[backend]} did not recover:\n{done.stderr}")
        return max(ends) - float(Path(folder, "killed").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--run-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run_rank:
        run_rank(args.run_rank[0], Path(args.run_rank[1]))
        return
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    for backend, label in LABELS.items():
        ms = [1000 * measure(backend) for _ in range(args.runs)]
        print(f"{label}: median {statistics.median(ms):.0f} ms, {min(ms):.0f} to {max(ms):.0f}")


if __name__ == "__main__":
    main()
