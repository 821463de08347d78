"""A step runs commands under one time limit, keeps their output in one log, and collects rows."""

import asyncio
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

GRACE_SECONDS = 2


class Verdict(Enum):
    PASSED = "ok"
    FAILED = "FAILED"
    MET = "met"
    MISSED = "MISSED"


@dataclass(frozen=True)
class Row:
    name: str
    verdict: Verdict
    text: str
    evidence: str = ""
    """The output behind a failure."""


@dataclass(frozen=True)
class Outcome:
    output: str
    """Both stdout and stderr."""
    trouble: str | None
    """How the command ended, unless it exited with 0."""
    seconds: float


@dataclass
class Step:
    log: Path
    limit_seconds: float
    environment: Mapping[str, str]
    rows: list[Row] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def passed(self, name: str, text: str) -> None:
        self.rows.append(Row(name, Verdict.PASSED, text))

    def failed(self, name: str, text: str, outcome: Outcome) -> None:
        self.rows.append(Row(name, Verdict.FAILED, text, outcome.output))

    async def run(self, command: Sequence[str | Path], **variables: str) -> Outcome:
        """Returns by the end of the step's time, and leaves none of the command's processes."""
        start = time.monotonic()
        seconds_left = self.started + self.limit_seconds - start
        # A pipe would stay open for as long as any descendant has it.
        with tempfile.TemporaryFile() as file:
            environment = {**self.environment, **variables}
            trouble = await _execute(command, environment, file.fileno(), seconds_left)
            file.seek(0)
            output = file.read().decode(errors="replace")
        outcome = Outcome(output, trouble, time.monotonic() - start)
        words = [*(f"{name}={value}" for name, value in variables.items()), *map(str, command)]
        with self.log.open("a") as log:
            log.write(f"$ {shlex.join(words)}\n{output}")
            log.write(f"[{trouble or 'exit status 0'}, {outcome.seconds:.1f} s]\n\n")
        return outcome


async def _execute(
    command: Sequence[str | Path], environment: Mapping[str, str], output: int, seconds: float
) -> str | None:
    if seconds <= 0:
        return "no time was left to start it"
    try:
        process = await asyncio.create_subprocess_exec(
            *command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        return f"cannot start {command[0]}: {error.strerror}"
    try:
        status = await asyncio.wait_for(process.wait(), seconds)
    except asyncio.TimeoutError:
        # On this signal, pytest prints the failures that it has so far.
        with suppress(ProcessLookupError, asyncio.TimeoutError):
            process.send_signal(signal.SIGINT)
            await asyncio.wait_for(process.wait(), GRACE_SECONDS)
        return f"out of time after {seconds:.0f} s"
    finally:
        _kill_session(process.pid)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(process.wait(), GRACE_SECONDS)
    if status < 0:
        return f"killed by signal {-status}"
    return f"exit status {status}" if status else None


def _kill_session(session: int) -> None:
    """Tests put ranks in process groups of their own. `allfold run` ends its job by itself."""
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGKILL)
