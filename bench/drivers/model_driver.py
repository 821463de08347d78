"""Times training and decoding of distilgpt2 in a rank, and checks the results against Gloo's."""

import contextlib
import copy
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import allfold.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from drivers import noop_backend
from drivers.torch_driver import interleaved, slowest
from harness.case import Case
from harness.scenario import OURS
from scenarios.model import BATCH_TOKENS, IN_GROUP_MEMORY, MODEL, NO_EXCHANGE

# The decoder is the example's.
sys.path.append(str(Path(__file__).parents[2] / "examples"))
from decode_parallel import decode

# DDP rebuilds its buckets for the second step, and they move into group memory in the third.
DDP_WARM_UP_STEPS = 3
DDP_STEPS = 5
# FSDP2's steps take twice as long, and its overhead is far above the noise, so fewer will do.
FSDP_WARM_UP_STEPS = 1
FSDP_STEPS = 2
PROMPT = [464, 1468, 46371, 28356]
TOKENS_PER_TURN = 4
DECODING_TURNS = 8


def ddp_steps(_case: Case, _seconds: float) -> dict[str, float]:
    return steps_of(trainings(replicated, DDP_WARM_UP_STEPS), DDP_STEPS)


def fsdp_steps(_case: Case, _seconds: float) -> dict[str, float]:
    return steps_of(trainings(sharded, FSDP_WARM_UP_STEPS), FSDP_STEPS)


def decoding(_case: Case, _seconds: float) -> dict[str, float]:
    """Returns the microseconds for each token."""
    decoders = {label: Decoder(group) for label, group in groups().items()}
    turns = {label: decoder.turn for label, decoder in decoders.items()}
    interleaved(turns, 1)
    times = interleaved(turns, DECODING_TURNS)
    if decoders[OURS].tokens != decoders["Gloo"].tokens:
        raise RuntimeError("allfold and Gloo have decoded different tokens")
    return times


@functools.cache
def groups() -> dict[str, Any]:
    gloo = dist.new_group(backend="gloo")
    return {OURS: dist.group.WORLD, "Gloo": gloo, NO_EXCHANGE: noop_backend.new_group()}


@functools.cache
def pretrained() -> Any:
    """Without dropout, so that results can be compared."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call, unused-ignore]
    model: Any = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
    model.loss_type = "ForCausalLM"
    model.config.eos_token_id = None
    return model.eval()


def replicated(model: Any, group: Any) -> torch.nn.Module:
    return DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True, init_sync=False
    )


def sharded(model: Any, group: Any) -> torch.nn.Module:
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    return model  # type: ignore[no-any-return]


class Training:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        self.draws = torch.Generator().manual_seed(dist.get_rank())

    def step(self) -> float:
        """The forward pass, the backward pass and an SGD update."""
        batch = torch.randint(50_000, (1, BATCH_TOKENS), generator=self.draws)
        slowest(0.0)
        start = time.perf_counter()
        self.model(batch, labels=batch, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return slowest(time.perf_counter() - start) * 1e6

    def has_weights_of(self, other: "Training") -> bool:
        """Exactly: with two ranks, halving before or after the sum gives the same bits."""
        return all(map(torch.equal, self._own_weights(), other._own_weights()))

    def _own_weights(self) -> Iterator[torch.Tensor]:
        return (p.to_local() if isinstance(p, DTensor) else p for p in self.model.parameters())


@functools.cache
def trainings(divide: Callable[[Any, Any], torch.nn.Module], warm_up: int) -> dict[str, Training]:
    made = {
        label: Training(divide(copy.deepcopy(pretrained()), group))
        for label, group in {IN_GROUP_MEMORY: dist.group.WORLD, **groups()}.items()
    }
    allfold.torch.use_group_memory(made[IN_GROUP_MEMORY].model)
    interleaved({label: training.step for label, training in made.items()}, warm_up)
    return made


def steps_of(by_label: dict[str, Training], steps: int) -> dict[str, float]:
    times = interleaved({label: training.step for label, training in by_label.items()}, steps)
    for label in OURS, IN_GROUP_MEMORY:
        if not by_label[label].has_weights_of(by_label["Gloo"]):
            raise RuntimeError(f"the weights of {label!r} differ from Gloo's")
    return times


class Decoder:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.tokens: list[int] = []
        self.source = decode(pretrained(), PROMPT, (1 + DECODING_TURNS) * TOKENS_PER_TURN)

    def turn(self) -> float:
        slowest(0.0)
        start = time.perf_counter()
        with torch.no_grad(), as_default(self.group):
            self.tokens += itertools.islice(self.source, TOKENS_PER_TURN)
        return slowest(time.perf_counter() - start) * 1e6 / TOKENS_PER_TURN


@contextlib.contextmanager
def as_default(group: Any) -> Iterator[None]:
    world, dist.group.WORLD = dist.group.WORLD, group
    try:
        yield
    finally:
        dist.group.WORLD = world
