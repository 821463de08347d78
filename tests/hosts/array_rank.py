"""A rank that learns everything from its launcher. Usage: array_rank.py FOLDER"""

import json
import socket
import sys
from pathlib import Path

import numpy as np

import allfold

SUMMED_BYTES = 4 << 20


def report(folder, group):
    """Checks a sum, and writes down on which host each rank is."""
    pattern = np.arange(SUMMED_BYTES // 4, dtype=np.int32)
    data = pattern * (group.rank + 1)
    group.all_reduce(data)
    assert (data == pattern * sum(range(group.size + 1))).all()

    host = socket.gethostname()
    layout = np.full(group.size, int(host.removeprefix("host")))
    group.all_gather(layout)
    text = json.dumps({"host": host, "layout": layout.tolist()})
    Path(folder, f"report-{group.rank}").write_text(text)
    group.shutdown()


if __name__ == "__main__":
    report(sys.argv[1], allfold.Group.from_env(timeout=120))
