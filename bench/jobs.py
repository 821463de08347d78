"""Starts programs. A job's ranks stay alive, and sleep between requests, to save their launches.

Rank r reads its requests, one a line, from the pipe FOLDER/r, and ends when that pipe does. Rank 0
prints each answer as a line of JSON.
"""

import json
import os
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS = (ROOT / ".peers").resolve()
FOLDER = "<folder>"
"""In a job's command, this word stands for the folder of its pipes."""
PATIENCE_S = 60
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

    def answer(self, patience_s: float = PATIENCE_S) -> Any:
        """The next line of JSON that it prints."""
        assert self._popen.stdout
        stdout, deadline = self._popen.stdout.fileno(), time.monotonic() + patience_s
        while True:
            while b"\n" in self._printed:
                line, self._printed = self._printed.split(b"\n", 1)
                if line.startswith(b'{"'):
                    return json.loads(line)
            if not select.select([stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise self._failure(f"no answer within {patience_s:g} s")
            if not (more := os.read(stdout, 1 << 16)):
                raise self._failure("it ended without an answer")
            self._printed += more

    def _failure(self, what: str) -> Failure:
        self._errors.seek(0)
        errors = self._errors.read().decode(errors="replace")
        return Failure(f"{what}\n{shlex.join(self._words)}\n{errors[-3000:]}")

    def end(self, grace_s: float) -> None:
        # SIGTERM first: a launcher needs the chance to take its ranks along.
        for wait_s, number in [(grace_s, signal.SIGTERM), (GRACE_S, signal.SIGKILL)]:
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(wait_s)
                break
            os.killpg(self._popen.pid, number)
        with self._popen, self._errors:
            pass


@contextmanager
def started(command: Command) -> Iterator[Process]:
    """On the way out it gets some time to end by itself, unless there was an error."""
    process, grace_s = Process(command), 0
    try:
        yield process
        grace_s = GRACE_S
    finally:
        process.end(grace_s)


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

    def ask(self, request: str, patience_s: float) -> Any:
        for pipe in self._pipes:
            pipe.write(f"{request}\n".encode())
        return self._process.answer(patience_s)

    def hang_up(self) -> None:
        for pipe in self._pipes:
            pipe.close()

    def end(self, grace_s: float) -> None:
        self.hang_up()
        self._process.end(grace_s)
        self._stack.close()


_alive: dict[tuple[str | Path, ...], Job] = {}


def ask(command: Command, ranks: int, request: str, patience_s: float = PATIENCE_S) -> Any:
    """Asks the job that runs `command`, which is started if there is none."""
    key = tuple(command)
    if key not in _alive:
        _alive[key] = Job(command, ranks)
    try:
        return _alive[key].ask(request, patience_s)
    except BaseException:
        _alive.pop(key).end(grace_s=0)
        raise


def end_all() -> None:
    for job in _alive.values():
        job.hang_up()
    while _alive:
        _alive.popitem()[1].end(GRACE_S)
