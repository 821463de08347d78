"""Trains a tiny model with FSDP2, and writes a distributed checkpoint in the background halfway.

torchrun --nproc-per-node 2 examples/frameworks/with_checkpoints.py checkpoint
torchrun --nproc-per-node 2 examples/frameworks/with_checkpoints.py checkpoint --resume
"""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import async_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import toy


def state_of(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batches: list[toy.Batch]
) -> float:
    for batch in batches:
        loss = toy.loss_of(model, batch)
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        optimizer.step()
        optimizer.zero_grad()
    return toy.mean_over_ranks(loss)


def main() -> None:
    parser = toy.make_parser(__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder for the checkpoint")
    parser.add_argument("--resume", action="store_true", help="load it, and train the second half")
    args = toy.parse_arguments(parser)
    if args.resume and not (args.checkpoint / ".metadata").is_file():
        parser.error(f"{args.checkpoint} holds no checkpoint")

    dist.init_process_group(args.backend)
    # `async_save` makes collective calls from another thread. On the group that training uses,
    # the ranks would order the two threads' calls differently.
    checkpoint_group = cast(dist.ProcessGroup, dist.new_group())

    model = toy.make_model()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    optimizer = toy.make_optimizer(model)
    batches = list(toy.make_rank_loader())
    half = len(batches) // 2

    if args.resume:
        state = state_of(model, optimizer)
        load(state, checkpoint_id=args.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        loss = train(model, optimizer, batches[half:])
    else:
        train(model, optimizer, batches[:half])
        saved = async_save(
            state_of(model, optimizer),
            checkpoint_id=args.checkpoint,
            process_group=checkpoint_group,
        )
        loss = train(model, optimizer, batches[half:])
        cast(Future[object], saved).result()

    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    toy.finish(weights, loss, args.save)


if __name__ == "__main__":
    main()
