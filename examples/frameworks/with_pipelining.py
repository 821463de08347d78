"""Trains a tiny model with pipeline parallelism: each rank holds some of its blocks.

torchrun --nproc-per-node 2 examples/frameworks/with_pipelining.py
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader

import toy

MICROBATCHES = 4


def main() -> None:
    args = toy.parse_arguments(toy.make_parser(__doc__))
    dist.init_process_group(args.backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if ranks > toy.BLOCKS:
        sys.exit(f"the model has {toy.BLOCKS} blocks, and each rank needs one")

    blocks = toy.make_model()[rank * toy.BLOCKS // ranks : (rank + 1) * toy.BLOCKS // ranks]
    stage = PipelineStage(blocks, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
    optimizer = toy.make_optimizer(blocks)
    # All ranks read the same batches. The first stage uses the inputs, and the last the targets.
    for inputs, targets in DataLoader(toy.make_dataset(), 2 * MICROBATCHES):
        losses: list[torch.Tensor] = []
        stage_inputs = [inputs] if stage.is_first else []
        schedule.step(*stage_inputs, target=targets if stage.is_last else None, losses=losses)
        optimizer.step()
        optimizer.zero_grad()

    loss = torch.stack(losses).mean().detach() if stage.is_last else torch.empty(())
    dist.broadcast(loss, src=ranks - 1)
    toy.finish(blocks.state_dict(), loss.item(), args.save)


if __name__ == "__main__":
    main()
