"""Times `dist.all_reduce` and DeepSpeed's shared-memory kernel alternately, in one rank."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.comm.torch import build_shm_op

from drivers.torch_driver import interleaved, trial
from harness.case import Case
from harness.scenario import OURS
from scenarios.deepspeed import FALLBACK, KERNEL

TURNS = 3
# As DeepSpeed's `inference_all_reduce` has it: 1 is AVX2, and 2 is AVX-512BW.
LEVEL_NEEDED = {"f32": 1, "bf16": 2}


def all_reduce(case: Case, seconds: float) -> dict[str, float]:
    calls = {OURS: dist.all_reduce}
    if kernel_level() >= LEVEL_NEEDED[case.dtype]:
        calls[KERNEL] = torch.ops.deepspeed.inference_all_reduce_.default
    else:
        calls[FALLBACK] = partial(dist.all_reduce, group=gloo())

    def timed(call: Any) -> Any:
        return partial(trial(case, lambda _, it: partial(call, it)).median_us, seconds / TURNS)

    return interleaved({label: timed(call) for label, call in calls.items()}, TURNS)


@cache
def kernel_level() -> int:
    """Starts the kernel, which names its files in /dev/shm after the job's port."""
    job = f"allfold-bench-{os.getppid()}"
    os.environ.update(LOCAL_SIZE=str(dist.get_world_size()), MASTER_ADDR="", MASTER_PORT=job)
    kernel = build_shm_op()
    kernel.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    # DeepSpeed never removes those files.
    for file in Path("/dev/shm").glob(f"*_{job}_{dist.get_rank()}"):
        file.unlink()
    return int(kernel.vector_kernel_level())


@cache
def gloo() -> Any:
    return dist.new_group(backend="gloo")
