"""Trains a tiny model with DDP under `torch.compile`, which needs a C++ compiler.

torchrun --nproc-per-node 2 examples/frameworks/with_compile.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import toy


@torch.compile(fullgraph=True)
def mean_over_ranks(value: torch.Tensor) -> torch.Tensor:
    """A collective can be part of a compiled graph."""
    share = value / dist.get_world_size()
    dist.all_reduce(share)
    return share


def main() -> None:
    args = toy.parse_arguments(toy.make_parser(__doc__))
    dist.init_process_group(args.backend)

    model = toy.make_model()
    compiled = torch.compile(DistributedDataParallel(model))
    optimizer = toy.make_optimizer(model)
    for inputs, targets in toy.make_rank_loader():
        loss = torch.nn.functional.mse_loss(compiled(inputs), targets)
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        optimizer.step()
        optimizer.zero_grad()

    toy.finish(model.state_dict(), mean_over_ranks(loss.detach()).item(), args.save)


if __name__ == "__main__":
    main()
