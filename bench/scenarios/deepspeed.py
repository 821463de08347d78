"""Compares `dist.all_reduce` on allfold with DeepSpeed's shared-memory kernel."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from contenders.python_ranks import Torch
from harness.case import KIB, SIZES, Case
from harness.jobs import PEERS, run
from harness.scenario import OURS, Comparison, Scenario
from harness.targets import worst_ratio
from harness.topology import env

VERSION = "0.20.3"
HOME = PEERS / f"deepspeed-{VERSION}-{sys.implementation.cache_tag}"
# Its other requirements come with requirements-dev.txt. It must use this Python's torch.
PACKAGES = [f"deepspeed=={VERSION}", "einops", "hjson", "msgpack", "ninja", "psutil", "py-cpuinfo"]
VARIABLES = {
    "DS_ACCELERATOR": "cpu",
    "PATH": f"{HOME / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HOME)])),
    "TORCH_EXTENSIONS_DIR": HOME / "built",
}
KERNEL = "DeepSpeed"
FALLBACK = "DeepSpeed, falling back to Gloo"


@dataclass(frozen=True)
class WithDeepSpeed(Torch):
    def prepare(self) -> Mapping[str, str]:
        versions = {**super().prepare(), "deepspeed": VERSION}
        if not HOME.exists():
            print(f"installing DeepSpeed {VERSION}", file=sys.stderr)
            options = ["--no-deps", "--no-build-isolation", f"--target={HOME}"]
            run([sys.executable, "-m", "pip", "install", *options, *PACKAGES])
        build = "from deepspeed.comm.torch import build_shm_op; assert build_shm_op()"
        run([*env(VARIABLES), sys.executable, "-c", build])
        return versions


RANKS = WithDeepSpeed(OURS, "drivers.deepspeed_driver.all_reduce", variables=VARIABLES)

SCENARIO = Scenario(
    "deepspeed",
    "Against DeepSpeed",
    [
        Comparison(
            "`dist.all_reduce` against DeepSpeed's kernel",
            Case(),
            SIZES,
            [RANKS],
            [worst_ratio(1, least=16 * KIB)],
        ),
        Comparison(
            "bf16 against DeepSpeed, or its fall-back to Gloo",
            Case(dtype="bf16"),
            SIZES[:-1],
            [RANKS],
        ),
    ],
    rounds=5,
    seconds=0.06,
    note="DeepSpeed's own builder compiles the kernel. It is called as the bare operator "
    "`torch.ops.deepspeed.inference_all_reduce_`, without DeepSpeed's Python around it, and takes "
    "turns with allfold in one job. It spins, and checks neither the calls nor the peers. Its bf16 "
    "code needs AVX-512BW. On a CPU without that, DeepSpeed itself falls back to Gloo, as the table "
    "then says.",
)
