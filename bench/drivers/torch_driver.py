"""Times collectives and DDP steps in a torch.distributed rank. All times are in microseconds."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from drivers.timing import ROOT, Bits, Operands, Trial
from harness.case import Case
from harness.scenario import OURS
from scenarios.hosts import QUEUED_CALLS
from scenarios.python import BATCH, EMPTY_BACKEND, LAYERS, NO_DDP, WIDTH

WARM_UP_STEPS = 3
STEPS = 7
TURNS = 5
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}

Call = Callable[[], object]


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def interleaved(measurements: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """The median of each measurement. They alternate, so drift in speed affects all alike."""
    by_turn = [[measure() for measure in measurements.values()] for _ in range(turns)]
    return dict(zip(measurements, map(median, zip(*by_turn, strict=True)), strict=True))


def trial(case: Case, make_call: Callable[[Tensor, Tensor], Call]) -> Trial:
    """`make_call` gets the input and the output, which are in torch's own memory."""

    def allocate(size: int) -> Bits:
        return torch.empty(size, dtype=torch.uint8).numpy()

    operands = Operands(case, dist.get_rank() % case.ranks, allocate)
    tensors = [torch.from_numpy(bits) for bits in (operands.input, operands.output)]
    call = make_call(*(it.view(DTYPES[case.dtype]) for it in tensors))
    return Trial(operands, call, dist.barrier, slowest)


def blocking_call(collective: str, source: Tensor, target: Tensor) -> Call:
    """The torch call for a collective, in place or out of place as torch defines it."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def blocks_on_root(whole: Tensor) -> list[Tensor] | None:
        return list(whole.chunk(ranks)) if rank == ROOT else None

    def send_and_receive() -> None:
        if rank % 2 == 0:
            dist.send(source, (rank + 1) % ranks)
        dist.recv(target, (rank - 1) % ranks)
        if rank % 2 == 1:
            dist.send(source, (rank + 1) % ranks)

    calls: dict[str, Call] = {
        "all-reduce": partial(dist.all_reduce, target),
        "reduce": partial(dist.reduce, target, ROOT),
        "reduce-scatter": partial(dist.reduce_scatter_tensor, target, source),
        "all-gather": partial(dist.all_gather_into_tensor, target, source),
        "broadcast": partial(dist.broadcast, target, ROOT),
        "gather": partial(dist.gather, source, blocks_on_root(target), ROOT),
        "scatter": partial(dist.scatter, target, blocks_on_root(source), ROOT),
        "all-to-all": partial(dist.all_to_all_single, target, source),
        "send-recv": send_and_receive,
        "barrier": dist.barrier,
    }
    return calls[collective]


def collective(case: Case, seconds: float) -> float:
    return trial(case, partial(blocking_call, case.collective)).median_us(seconds)


def queued_all_reduces(case: Case, seconds: float) -> float:
    """From queueing async calls on equal parts of the array to the end of them all."""

    def call(parts: tuple[Tensor, ...]) -> None:
        for work in [dist.all_reduce(part, async_op=True) for part in parts]:
            work.wait()

    return trial(case, lambda _, it: partial(call, it.chunk(QUEUED_CALLS))).median_us(seconds)


class EmptyGroup(dist.ProcessGroup):  # type: ignore[misc, unused-ignore]
    """The least that a Python backend can cost: torch calls it directly, and it does nothing."""

    def allreduce(self, tensors: object, opts: object) -> None:  # type: ignore[override, unused-ignore]
        return None


def all_reduce_and_empty_backend(case: Case, seconds: float) -> dict[str, float]:
    """On the default group, and on an empty one. For both, the slowest rank counts."""

    def on(group: Any, case: Case) -> Callable[[], float]:
        made = trial(case, lambda _, it: partial(dist.all_reduce, it, dist.ReduceOp.SUM, group))
        return partial(made.median_us, seconds / TURNS)

    # On the empty group each rank is on its own, and its sum is its input.
    empty = on(EmptyGroup(dist.get_rank(), case.ranks), replace(case, ranks=1))
    return interleaved({OURS: on(dist.group.WORLD, case), EMPTY_BACKEND: empty}, TURNS)


def training_steps(_case: Case, _seconds: float) -> dict[str, float]:
    times = interleaved({label: it.step for label, it in trainings().items()}, STEPS)
    for label in OURS, "Gloo":
        trainings()[label].check()
    return times


@cache
def trainings() -> dict[str, "Training"]:
    torch.manual_seed(dist.get_rank())
    groups = {OURS: dist.group.WORLD, "Gloo": dist.new_group(backend="gloo"), NO_DDP: None}
    made = {label: Training(group) for label, group in groups.items()}
    interleaved({label: training.step for label, training in made.items()}, WARM_UP_STEPS)
    return made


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
