"""Compares training and decoding distilgpt2 on allfold, on Gloo, and with no communication."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from contenders.python_ranks import Torch
from harness.case import NO_SIZE, Case
from harness.jobs import run
from harness.scenario import OURS, Comparison, Scenario, Target
from harness.targets import share_saved

MODEL = "distilbert/distilgpt2"
BATCH_TOKENS = 32
IN_GROUP_MEMORY = f"{OURS} with `use_group_memory`"
NO_EXCHANGE = "No exchange"


@dataclass(frozen=True)
class OnModel(Torch):
    def prepare(self) -> Mapping[str, str]:
        versions = super().prepare()
        fetch_model()
        return versions


@functools.cache
def fetch_model() -> None:
    """The ranks have no network, so they need it in the cache."""
    fetch = f"import transformers; transformers.GPT2LMHeadModel.from_pretrained({MODEL!r})"
    run([sys.executable, "-c", fetch])


def comparison(title: str, function: str, targets: list[Target], rate: str = "") -> Comparison:
    ranks = OnModel(
        OURS, f"drivers.model_driver.{function}", pinned=False, packages=("transformers",)
    )
    return Comparison(title, Case(), NO_SIZE, [ranks], targets, baselines=[NO_EXCHANGE], rate=rate)


UNCHANGED_PROGRAM = share_saved("Gloo's overhead that is gone", "Gloo", NO_EXCHANGE, 0.75)
WITH_GROUP_MEMORY = share_saved(
    "With `use_group_memory`", "Gloo", NO_EXCHANGE, 0.75, IN_GROUP_MEMORY
)

SCENARIO = Scenario(
    "gpt2",
    "Training and decoding distilgpt2",
    [
        comparison("A DDP step on distilgpt2", "ddp_steps", [UNCHANGED_PROGRAM, WITH_GROUP_MEMORY]),
        comparison(
            "An FSDP2 step on distilgpt2", "fsdp_steps", [UNCHANGED_PROGRAM, WITH_GROUP_MEMORY]
        ),
        comparison(
            "Tensor-parallel decoding of distilgpt2", "decoding", [UNCHANGED_PROGRAM], "tokens"
        ),
    ],
    rounds=5,
    note=f"A step is a forward pass, a backward pass and an SGD update in f32, on {BATCH_TOKENS} "
    "tokens for each rank. So small a batch lets the exchange stand out from the noise. The decoder "
    "is examples/decode_parallel.py. Each rank has one thread and is not pinned. The backends take "
    "turns in one job, and allfold's weights and tokens must equal Gloo's. Gloo's overhead is its "
    "time less that with no exchange. More than all of it can go, as `use_group_memory` also "
    "spares FSDP2 the page faults of allocating its buffers anew.",
)
