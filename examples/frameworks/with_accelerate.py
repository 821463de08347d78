"""Trains a tiny model in a loop of its own, with Hugging Face's accelerate.

torchrun --nproc-per-node 2 examples/frameworks/with_accelerate.py
"""

import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

import toy


def main() -> None:
    args = toy.parse_arguments(toy.make_parser(__doc__))
    # accelerate refuses the name "allfold", but it uses a group that is there already.
    dist.init_process_group(args.backend)
    accelerator = Accelerator(cpu=True)

    model = toy.make_model()
    wrapped, optimizer, loader = accelerator.prepare(
        model, toy.make_optimizer(model), DataLoader(toy.make_dataset(), toy.BATCH)
    )
    for batch in loader:
        loss = toy.loss_of(wrapped, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    losses = accelerator.gather(loss.detach())
    toy.finish(model.state_dict(), losses.mean().item(), args.save)


if __name__ == "__main__":
    main()
