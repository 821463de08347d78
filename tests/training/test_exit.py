"""A script may end with async work in flight, and without `destroy_process_group`."""

import os
from pathlib import Path

from .commands import run_python

# Each job has two ranks, and the jobs take turns at nine ways to end.
JOBS = int(os.environ.get("TEST_EXITS", "27"))


def test_exits_with_work_in_flight_are_clean(backend, tmp_path):
    script = Path(__file__).with_name("abrupt_exits.py")
    # The script limits the time of each job.
    run = run_python(script, backend, JOBS, tmp_path, timeout_s=None)
    ends = run.stdout.splitlines()
    assert [end for end in ends if not end.endswith(" 0 0")] == [], run.stderr
    assert (run.returncode, len(ends)) == (0, JOBS), run.stderr
