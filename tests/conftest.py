import os
from pathlib import Path

# The flight records of the tests' verdicts go here, and not into the user's home.
os.environ["XDG_STATE_HOME"] = str(Path(__file__).resolve().parents[1] / "target" / "state")
os.environ["TORCH_FR_DUMP_TEMP_FILE"] = os.path.join(os.environ["XDG_STATE_HOME"], "torch-trace-")

# These need environments of their own, so they run only when named: see `make test-frameworks` and
# `make test-dist`.
collect_ignore = ["frameworks", "packages"]
