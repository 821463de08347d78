"""The step that comes before all others."""

import re
import sys
from pathlib import Path

from runner import speeds
from runner.checks import BUNDLE
from runner.step import Step


async def setup(step: Step, site: Path) -> None:
    """Installs the wheel into `site`, names the GPUs, and fills the driver's cache of kernels."""
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-cache-dir"]
    outcome = await step.run([*pip, f"--target={site}", *BUNDLE.glob("*.whl")])
    if outcome.trouble:
        step.failed("installing the wheel", outcome.trouble, outcome)

    outcome = await step.run([sys.executable, "-m", "allfold", "doctor"])
    if gpus := re.findall(r"cuda:\d+ is (.*)", outcome.output):
        step.passed("GPU", ", ".join(f"{gpus.count(gpu)} x {gpu}" for gpu in sorted(set(gpus))))
    else:
        step.failed("GPU", "allfold doctor names none", outcome)

    # Or else the first processes of all the checks would compile the kernels at once.
    await speeds.bench(step, "compiling the kernels", ["--fold=2", "--sizes=1M"])
