"""Starts the contenders' processes, sends them requests, and stops them.

Launching ranks is slow, so a job stays running, and sleeps between requests. Rank r reads one
request a line from the pipe FOLDER/r, and exits when that pipe closes. Rank 0 prints each answer as
a line of JSON.
"""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PEERS = (ROOT / ".peers").resolve()
FOLDER = "<folder>"
"""In a job's command, this word stands for the folder of its pipes."""
TIMEOUT_S = 60
GRACE_S = 5

Command = Sequence[str | Path]


class Failure(Exception):
    """A step of the comparison failed. The message is for the user."""


class Process:
    def __init__(self, command: Command) -> None:
        self._words = [str(word) for word in command]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._printed = b""
        try:
            self._popen = subprocess.Popen(
                self._words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                process_group=0,
            )
        except OSError as error:
            self._errors.close()
            raise Failure(f"cannot start {self._words[0]}: {error.strerror}") from None

    def answer(self, timeout_s: float = TIMEOUT_S) -> Any:
        """The next line of JSON that it prints."""
        assert self._popen.stdout
        stdout, deadline = self._popen.stdout.fileno(), time.monotonic() + timeout_s
        while True:
            while b"\n" in self._printed:
                line, self._printed = self._printed.split(b"\n", 1)
                if line.startswith(b'{"'):
                    return json.loads(line)
            if not select.select([stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise self._failure(f"no answer within {timeout_s:g} s")
            if not (more := os.read(stdout, 1 << 16)):
                raise self._failure("it ended without an answer")
            self._printed += more

    def _failure(self, what: str) -> Failure:
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace")
        return Failure(f"{what}\n{shlex.join(self._words)}\n{errors[-3000:]}")

    def end(self, grace_s: float) -> None:
        # SIGTERM first: a launcher needs the chance to stop its ranks.
        for wait_s, number in [(grace_s, signal.SIGTERM), (GRACE_S, signal.SIGKILL)]:
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(wait_s)
                break
            os.killpg(self._popen.pid, number)
        with self._popen, self._errors:
            pass


@contextmanager
def started(command: Command) -> Iterator[Process]:
    """Runs a process for a `with` block. It then has `GRACE_S` to exit, or none after an error."""
    process, grace_s = Process(command), 0
    try:
        yield process
        grace_s = GRACE_S
    finally:
        process.end(grace_s)


def first_answer(*commands: Command) -> Any:
    """Runs the commands concurrently, and returns the first command's line of JSON."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started(command)) for command in commands]
        return processes[0].answer()


def python_driver(module: str) -> Command:
    """The command that runs drivers/MODULE.py on this Python."""
    return [sys.executable, ROOT / "bench/run_driver.py", module]


def run(command: Command) -> str:
    """Runs a step of the set-up, and returns what it prints."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise Failure(f"{words[0]} failed\n{shlex.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


class Job:
    def __init__(self, command: Command, ranks: int) -> None:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._pipes = []
            for rank in range(ranks):
                os.mkfifo(folder / str(rank))
                # Opened for reading too, or this would wait for the rank.
                self._pipes.append(stack.enter_context((folder / str(rank)).open("r+b", 0)))
            self._process = Process([folder if word == FOLDER else word for word in command])
            self._stack = stack.pop_all()

    def ask(self, request: str, timeout_s: float) -> Any:
        for pipe in self._pipes:
            pipe.write(f"{request}\n".encode())
        return self._process.answer(timeout_s)

    def close_pipes(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def end(self, grace_s: float) -> None:
        self.close_pipes()
        self._process.end(grace_s)
        self._stack.close()


_running: dict[tuple[str | Path, ...], Job] = {}


def ask(command: Command, ranks: int, request: str, timeout_s: float = TIMEOUT_S) -> Any:
    """Sends a request to the job that runs `command`, starting it first if need be."""
    key = tuple(command)
    if key not in _running:
        _running[key] = Job(command, ranks)
    try:
        return _running[key].ask(request, timeout_s)
    except BaseException:
        _running.pop(key).end(grace_s=0)
        raise


def end_all() -> None:
    for job in _running.values():
        job.close_pipes()
    while _running:
        _running.popitem()[1].end(GRACE_S)
