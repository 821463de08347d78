"""What the recipes share: their options, a tiny model, synthetic data and the last step."""

import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import allfold.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WIDTH = 16
BLOCKS = 4
SAMPLES = 64
BATCH = 4  # samples per rank and step

Batch = tuple[torch.Tensor, ...]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--backend", choices=["allfold", "gloo"], default="allfold", help="default: %(default)s"
    )
    parser.add_argument("--save", type=Path, help="a folder for each rank's final weights")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if "RANK" not in os.environ:
        sys.exit(f"start this with a launcher: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")
    return args


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))
        for _ in range(BLOCKS)
    ]
    return nn.Sequential(*blocks)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def make_dataset() -> TensorDataset:
    """Random vectors as inputs, and the same vectors reversed as targets."""
    inputs = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs.flip(1))


def make_rank_loader() -> DataLoader[Batch]:
    """This rank's share of the data, for the recipes whose framework does not divide it."""
    dataset = make_dataset()
    return DataLoader(dataset, BATCH, sampler=DistributedSampler(dataset))


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def mean_over_ranks(value: torch.Tensor) -> float:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def finish(weights: Mapping[str, object], loss: float, folder: Path | None) -> None:
    """Saves this rank's weights, prints which backend trained them, and leaves the group."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(weights, folder / f"rank{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        backend = "allfold" if allfold.torch.is_in_use() else "gloo"
        print(f"trained on {backend}, final loss {loss:.6f}", flush=True)
    dist.destroy_process_group()
