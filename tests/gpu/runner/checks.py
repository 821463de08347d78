"""The steps that check for right results. They may share the GPU."""

import asyncio
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from runner.step import Outcome, Step

BUNDLE = Path("gpu-bundle")
RUST_TESTS = BUNDLE / "cuda-tests"
ESSENTIALS = "tests/gpu/test_essentials.py"
PYTEST = [sys.executable, "-m", "pytest", "-v", "-ra", "--tb=short", "--durations=10"]
PYTEST += ["-p", "no:cacheprovider"]

# Without a driver, the tests then fail and don't skip. Some hold up one stream, and need the others
# to have queues of their own.
RUST_VARIABLES = {"TEST_REQUIRE_CUDA": "1", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}


async def rust(step: Step, words: Sequence[str]) -> None:
    outcome = await step.run([RUST_TESTS, "--test-threads=4", *words], **RUST_VARIABLES)
    _judge_rust(step, "Rust tests", outcome)


async def essentials(step: Step) -> None:
    """It has a row for each test and backend."""
    # The tests give up in time to report, even if some hang.
    seconds = str(0.7 * step.limit_seconds)
    outcome = await step.run([*PYTEST, ESSENTIALS], TEST_ALL_SECONDS=seconds)
    results = re.findall(r"::test_(\w+)\[(\d)-(\w+)\] (PASSED|FAILED)", outcome.output)
    for test, ranks, backend, result in results:
        name, text = f"{backend}: {test.replace('_', ' ')}", f"a group of {ranks}"
        step.passed(name, text) if result == "PASSED" else step.failed(name, text, outcome)
    if not results or outcome.trouble and all(it[-1] == "PASSED" for it in results):
        step.failed("essentials", outcome.trouble or "none ran", outcome)


async def python(step: Step, words: Sequence[str]) -> None:
    outcome = await step.run([*PYTEST, "tests/gpu", f"--ignore={ESSENTIALS}", *words])
    totals = re.findall(r"^=+ (.*) in [\d.]+s", outcome.output, re.MULTILINE) or ["no totals"]
    if outcome.trouble or "passed" not in totals[-1]:
        step.failed("Python tests", f"{totals[-1]}: {outcome.trouble or 'none passed'}", outcome)
    else:
        step.passed("Python tests", f"{totals[-1]}, {outcome.seconds:.0f} s")


async def sanitizer(step: Step) -> None:
    """Racecheck and synccheck look at shared memory and barriers, and our kernels have neither."""
    await asyncio.gather(
        _expect_report(step),
        _expect_clean(step, "memcheck", "threads"),
        _expect_clean(step, "memcheck", "processes"),
        # It does not see what other processes write.
        _expect_clean(step, "initcheck", "threads"),
    )


async def _expect_clean(step: Step, tool: str, ranks: str) -> None:
    name = f"{tool}, ranks as {ranks}"
    outcome = await _sanitize(step, tool, [f"sanitized::{ranks}"])
    counts = re.findall(r"^=+ ERROR SUMMARY: (\d+) error", outcome.output, re.MULTILINE)
    if not counts:
        step.failed(name, f"no summary: {outcome.trouble or 'it checked nothing'}", outcome)
    elif errors := max(map(int, counts)):
        step.failed(name, f"{errors} reports", outcome)
    else:
        _judge_rust(step, name, outcome)


async def _expect_report(step: Step) -> None:
    """A clean run means something only if the tool sees our kernels in the ranks' processes."""
    name = "memcheck, a planted overrun"
    outcome = await _sanitize(step, "memcheck", ["--ignored", "overrun"])
    if "Invalid __global__" in outcome.output:
        step.passed(name, f"found, {outcome.seconds:.0f} s")
    else:
        step.failed(name, f"not found: {outcome.trouble or 'no report'}", outcome)


async def _sanitize(step: Step, tool: str, words: Sequence[str]) -> Outcome:
    options = ["--target-processes=all", "--require-cuda-init=yes", "--error-exitcode=9"]
    # The binary is stripped, so a backtrace of the host would only bury the report.
    options += ["--print-limit=10", "--show-backtrace=device", "--max-connections=64"]
    command: list[str | Path] = ["compute-sanitizer", f"--tool={tool}", *options, RUST_TESTS]
    return await step.run([*command, "--test-threads=1", *words], **RUST_VARIABLES)


def _judge_rust(step: Step, name: str, outcome: Outcome) -> None:
    totals = re.findall(
        r"^test result: \w+\. (\d+) passed; (\d+) failed", outcome.output, re.MULTILINE
    )
    if not totals:
        step.failed(name, f"no totals: {outcome.trouble}", outcome)
        return
    # The test runner counts a test that says it has skipped itself as passed.
    skipped = len(set(re.findall(r"\bskipped (\S+): ", outcome.output)))
    passed, failed = int(totals[-1][0]) - skipped, int(totals[-1][1])
    text = f"{passed} passed, {failed} failed, {skipped} skipped"
    if outcome.trouble or passed <= 0:
        step.failed(name, f"{text}: {outcome.trouble or 'none passed'}", outcome)
    else:
        step.passed(name, f"{text}, {outcome.seconds:.0f} s")
