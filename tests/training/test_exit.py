"""A script may end with async work in flight, and without `destroy_process_group`."""

from pathlib import Path

from .commands import run_python

JOBS = 200


def test_every_rank_exits_with_zero(backend, tmp_path):
    script = Path(__file__).with_name("abrupt_exits.py")
    run = run_python(script, backend, JOBS, tmp_path, timeout_s=240)
    ends = run.stdout.splitlines()
    assert [end for end in ends if not end.endswith(" 0 0")] == [], run.stderr
    assert (run.returncode, len(ends)) == (0, JOBS), run.stderr
