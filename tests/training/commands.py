"""Runs a Python command that starts ranks of its own."""

import contextlib
import os
import signal
import subprocess
import sys

from time_limits import JOB_TIMEOUT_S

from .ranks import GRACE_S, LOOPBACK


def run_python(*arguments, timeout_s=JOB_TIMEOUT_S):
    """Like `subprocess.run`, but a time-out ends the ranks too, and keeps what they printed."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command,
        env=os.environ | LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            pass
        finally:
            stop(process)
        stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def stop(process):
    # SIGTERM first: torchrun's ranks are in sessions of their own, so it must end them itself.
    for signal_number in [signal.SIGTERM, signal.SIGKILL]:
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
