"""The steps that measure with `allfold bench`. Nothing else may run beside them."""

import json
import sys
from typing import Any

from runner.step import Row, Step, Verdict

FOLD_TARGET = 0.85
"""The fold kernel's share of the bandwidth of a copy."""
GLOO_TARGET = 10
"""How many times as fast as Gloo an all-reduce of `TARGET_BYTES` is."""
TARGET_BYTES = 25 << 20

OTHERS = "reduce,reduce-scatter,all-gather,broadcast,gather,scatter,all-to-all,barrier,send-recv"
WITH_TORCH = f"--python={sys.executable}"


async def fold(step: Step) -> None:
    for dtype in ("f32", "bf16"):
        name = f"fold, {dtype}"
        for row in await bench(step, name, ["--fold=2,4,8", f"--dtype={dtype}"]):
            share = row["share_of_copy"]
            text = f"{row['gb_per_s']:.0f} GB/s, {share:.1%} of the copy's"
            text += f" {row['copy_gb_per_s']:.0f} (target {FOLD_TARGET:.0%})"
            verdict = Verdict.MET if share >= FOLD_TARGET else Verdict.MISSED
            step.rows.append(Row(f"{name}, {row['sources']} sources", verdict, text))


async def all_reduce(step: Step) -> None:
    for ranks in (2, 4):
        words = [f"--ranks={ranks}", "--sizes=1K,1M,25M,100M", WITH_TORCH]
        for row in await bench(step, f"all-reduce, {ranks} ranks", words):
            step.rows.append(_against_gloo(row) if row["bytes"] == TARGET_BYTES else _row(row))
    for path, variables in [
        ("pinned", {"ALLFOLD_CUDA_STAGING": "0"}),
        ("TCP", {"ALLFOLD_LINK": "tcp", "ALLFOLD_IFNAME": "lo"}),
    ]:
        words = ["--sizes=25M", "--no-torch"]
        for row in await bench(step, f"all-reduce, {path}", words, **variables):
            step.rows.append(_row(row, path))


async def others(step: Step) -> None:
    for row in await bench(step, "other collectives", [OTHERS, "--sizes=25M", WITH_TORCH]):
        step.rows.append(_row(row))


async def ddp_step(step: Step) -> None:
    """On two ranks, which share a GPU if there is only one. An older NCCL takes only one rank then."""
    for ranks in (2, 1):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [sys.executable, *launcher, "tests/gpu/step_time.py", "nccl"]
        outcome = await step.run(command, NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_SOCKET_IFNAME="lo")
        for row in _json_lines(outcome.output):
            plain, wrapped = row["plain_us"], row["wrapped_us"]
            text = f"{wrapped:.0f} us, NCCL alone {plain:.0f} = {wrapped / plain:.2f}x the time"
            return step.passed(f"DDP step on allfold_nccl, a group of {ranks}", text)
    step.failed("DDP step on allfold_nccl", outcome.trouble or "no figures", outcome)


def _json_lines(output: str) -> list[dict[str, Any]]:
    lines = output.splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]


async def bench(step: Step, name: str, words: list[str], **variables: str) -> list[dict[str, Any]]:
    """The rows that it printed. It checks its results, so a failure is a failed check."""
    command = [sys.executable, "-m", "allfold", "bench", "--device=cuda", "--duration=0.05"]
    # A call that is stuck then says on whom, and leaves time for the step's other commands.
    outcome = await step.run([*command, "--json", *words], ALLFOLD_TIMEOUT="15s", **variables)
    rows = _json_lines(outcome.output)
    if outcome.trouble or not rows:
        step.failed(name, outcome.trouble or "no figures", outcome)
    return rows


def _against_gloo(row: dict[str, Any]) -> Row:
    plain = _row(row)
    if why := row["gloo"].get("missing"):
        return Row(plain.name, Verdict.FAILED, f"{plain.text}; no figure for Gloo", why)
    is_met = row["gloo"]["median_us"] >= GLOO_TARGET * row["median_us"]
    verdict = Verdict.MET if is_met else Verdict.MISSED
    return Row(plain.name, verdict, f"{plain.text} (target {GLOO_TARGET}x Gloo)")


def _row(row: dict[str, Any], *facts: str) -> Row:
    name = [row["collective"], f"{row['ranks']} ranks"]
    text = [f"{row['median_us']:.1f} us"]
    if size := row["bytes"]:
        name.append(f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB")
        text.append(f"copy {row['copy_us']:.1f}")
    for rival in ("Gloo", "NCCL"):
        if us := row[rival.lower()].get("median_us"):
            text.append(f"{rival} {us:.0f} = {us / row['median_us']:.1f}x")
    return Row(", ".join([*name, *facts]), Verdict.PASSED, ", ".join(text))
