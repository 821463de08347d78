"""A script may end with async work in flight, and without `destroy_process_group`."""

from pathlib import Path

from .commands import run_python

# Each job has two ranks. An exit takes a third of a second, most of it in the destructors of torch.
JOBS = 100


def test_200_exits_in_a_row_are_clean(backend, tmp_path):
    script = Path(__file__).with_name("abrupt_exits.py")
    run = run_python(script, backend, JOBS, tmp_path, timeout_s=240)
    ends = run.stdout.splitlines()
    assert [end for end in ends if not end.endswith(" 0 0")] == [], run.stderr
    assert (run.returncode, len(ends)) == (0, JOBS), run.stderr
