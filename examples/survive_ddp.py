"""Fits a small model with DDP, and goes on when ranks die. Kill one, or let `--kill-at` do it.

allfold run -n 3 --restarts 2 -- python examples/survive_ddp.py --kill-at 100
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from allfold.torch import Replica
from torch import nn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the first rank 0 dies there")
    args = parser.parse_args()
    is_doomed = os.environ.get("RANK") == "0" and "ALLFOLD_JOIN" not in os.environ

    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    replica = Replica(model, torch.optim.Adam(model.parameters(), lr=0.01))

    def compute(ddp: nn.Module) -> float:
        """A step's batch is the same however many ranks share it."""
        batch = torch.randn(240, 8, generator=torch.Generator().manual_seed(replica.steps))
        own = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
        loss = nn.functional.mse_loss(ddp(own), own.sin().sum(1, keepdim=True))
        if is_doomed and replica.steps == args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()  # type: ignore[no-untyped-call]
        time.sleep(0.02)  # As if the model were larger.
        return loss.item()

    while replica.steps < args.steps:
        loss = replica.step(compute)
        if dist.get_rank() == 0 and replica.steps % 50 == 0:
            print(f"step {replica.steps}: loss {loss:.4f} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
