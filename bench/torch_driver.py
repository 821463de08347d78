"""What a rank measures through torch.distributed. Each measurement returns microseconds."""

import time
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from batches import MIN_BATCHES, WARM_UP_BATCHES, Trial

EMPTY_BACKEND = "empty"

LAYERS = 8
WIDTH = 2048
BATCH = 8


class EmptyGroup(dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    """The least that a Python backend can cost: torch calls it directly, and it does nothing."""

    def allreduce(self, tensors: object, opts: object) -> None:  # type: ignore[override, unused-ignore]
        return None


def join(backend: str, store: str, rank: int, ranks: int) -> None:
    torch.set_num_threads(1)
    if backend == EMPTY_BACKEND:
        dist.Backend.register_backend(backend, lambda *_: EmptyGroup(rank, ranks), devices=["cpu"])
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks)


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def all_reduce(size: int, seconds: float) -> float:
    tensor = torch.empty(size // 4, dtype=torch.float32)
    data = tensor.numpy()
    # With the empty backend each rank is on its own, and its sum is its input.
    alone = dist.get_backend() == EMPTY_BACKEND
    rank, ranks = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
    trial = Trial(rank, ranks, data, data, partial(dist.all_reduce, tensor), slowest)
    return trial.median_us(seconds)


def training_step(with_ddp: bool) -> float:
    """The forward pass, the backward pass and an SGD update."""
    torch.manual_seed(dist.get_rank())
    model: torch.nn.Module = torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
    )
    if with_ddp:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(BATCH, WIDTH)

    times = []
    for _ in range(WARM_UP_BATCHES + MIN_BATCHES):
        slowest(0.0)
        start = time.perf_counter()
        optimizer.zero_grad()
        model(inputs).square().sum().backward()
        optimizer.step()
        times.append(slowest(time.perf_counter() - start))

    if with_ddp:
        checksum = sum(float(parameter.detach().sum()) for parameter in model.parameters())
        if slowest(checksum) != checksum:
            raise RuntimeError("the ranks' weights have drifted apart")
    return median(times[WARM_UP_BATCHES:]) * 1e6
