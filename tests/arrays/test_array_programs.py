"""Whole programs under the package's own `allfold` command."""

import subprocess
import sys

from time_limits import JOB_TIMEOUT_S


def run(program: str) -> subprocess.CompletedProcess[str]:
    launcher = [sys.executable, "-m", "allfold", "run", "-n", "2", "--"]
    command = [*launcher, sys.executable, "-c", program]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=JOB_TIMEOUT_S, check=False
    )


def test_it_needs_neither_torch_nor_numpy() -> None:
    done = run("""
import sys
sys.modules["torch"] = sys.modules["numpy"] = None
import allfold
group = allfold.Group.from_env()
data = group.alloc((2, 3), "int32")
data[1, 2] = group.rank + 1
group.all_reduce(data)
print(data.tolist())
""")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("[[0, 0, 0], [0, 0, 3]]") == 2


def test_exit_lets_queued_calls_end() -> None:
    done = run("""
import allfold, array, time
group = allfold.Group.from_env()
data = array.array("d", [1.0] * 1_000_000)
if group.rank == 0:
    group.all_reduce(data, async_op=True)
else:
    time.sleep(0.3)
    group.all_reduce(data)
    print(sum(data))
""")
    assert (done.returncode, done.stderr) == (0, "")
    assert "2000000.0" in done.stdout


def test_a_crash_is_a_verdict_for_a_receive_that_is_only_polled() -> None:
    done = run("""
import allfold
group = allfold.Group.from_env()
if group.rank == 0:
    raise KeyError
work = group.recv(bytearray(1), 0, async_op=True)
while not work.is_done():
    pass
work.wait()
""")
    assert "while it was needed" in done.stderr and "raised an exception" in done.stderr


def test_a_crash_does_not_wait_for_queued_calls() -> None:
    done = run("""
import allfold
group = allfold.Group.from_env()
if group.rank == 0:
    group.recv(bytearray(1), 1, async_op=True)
    raise KeyError
group.barrier()
""")
    assert done.returncode == 1
    assert "left the group while it was needed" in done.stderr
