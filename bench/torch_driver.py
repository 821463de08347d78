"""What a rank measures through torch.distributed. Each measurement returns microseconds."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from batches import Trial

LAYERS = 8
WIDTH = 2048
BATCH = 8

WARM_UP_STEPS = 3
STEPS = 11
TURNS = 5


class EmptyGroup(dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    """The least that a Python backend can cost: torch calls it directly, and it does nothing."""

    def allreduce(self, tensors: object, opts: object) -> None:  # type: ignore[override, unused-ignore]
        return None


def join(backend: str, store: str, rank: int, ranks: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def all_reduce(size: int, seconds: float) -> list[float]:
    tensor = torch.empty(size // 4, dtype=torch.float32)
    data, call = tensor.numpy(), partial(dist.all_reduce, tensor)
    trial = Trial(dist.get_rank(), dist.get_world_size(), data, data, call, slowest)
    return [trial.median_us(seconds)]


def all_reduce_and_nothing(size: int, seconds: float) -> list[float]:
    """On the default group, and on an empty one. For both, the slowest rank counts."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tensor = torch.empty(size // 4, dtype=torch.float32)
    data, call = tensor.numpy(), partial(dist.all_reduce, tensor, dist.ReduceOp.SUM)
    real = Trial(rank, ranks, data, data, partial(call, dist.group.WORLD), slowest)
    # On the empty group each rank is on its own, and its sum is its input.
    empty = Trial(0, 1, data, data, partial(call, EmptyGroup(rank, ranks)), slowest)
    return in_turns([partial(trial.median_us, seconds / TURNS) for trial in (real, empty)], TURNS)


def training_steps(_size: int, _seconds: float) -> list[float]:
    """With DDP on the default group, with DDP on Gloo, and without DDP. The model is fixed."""
    torch.manual_seed(dist.get_rank())
    trainings = [Training(dist.group.WORLD), Training(dist.new_group(backend="gloo")), Training()]
    steps = [training.step for training in trainings]
    in_turns(steps, WARM_UP_STEPS)
    times = in_turns(steps, STEPS)
    for training in trainings[:2]:
        training.check()
    return times


def in_turns(measurements: list[Callable[[], float]], turns: int) -> list[float]:
    """The median of each. They alternate, so all meet the machine at the same speeds."""
    by_turn = [[measure() for measure in measurements] for _ in range(turns)]
    return [median(times) for times in zip(*by_turn, strict=True)]


class Training:
    def __init__(self, group: Any = None) -> None:
        layers = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.model: torch.nn.Module = torch.nn.Sequential(*layers)
        if group is not None:
            self.model = DistributedDataParallel(
                self.model, process_group=group, gradient_as_bucket_view=True
            )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.inputs = torch.randn(BATCH, WIDTH)

    def step(self) -> float:
        """The forward pass, the backward pass and an SGD update."""
        slowest(0.0)
        start = time.perf_counter()
        self.optimizer.zero_grad()
        self.model(self.inputs).square().sum().backward()
        self.optimizer.step()
        return slowest(time.perf_counter() - start) * 1e6

    def check(self) -> None:
        checksum = sum(float(parameter.detach().sum()) for parameter in self.model.parameters())
        if slowest(checksum) != checksum:
            raise RuntimeError("the ranks' weights have drifted apart")
