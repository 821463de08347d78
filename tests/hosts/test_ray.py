"""Actors on a Ray cluster of two nodes."""

import json
import secrets
import sys
from importlib.util import find_spec

import pytest

from .cluster import HERE, cannot_run

pytestmark = pytest.mark.extra_launcher

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    # The hosts have a /run of their own, so Ray's files end with them.
    "RAY_TMPDIR": "/run",
    "PYTHONPATH": str(HERE),
}


def test_actors(cluster):
    if find_spec("ray") is None:
        cannot_run("Ray is missing: pip install ray")
    roles = [["--head", "--include-dashboard=false"], ["--address=host0:6379"]]
    for index, (host, role) in enumerate(zip(cluster.hosts, roles, strict=True)):
        node = [f"--node-ip-address={host.address}", f"--resources={json.dumps({host.name: 2})}"]
        size = ["--num-cpus=2", "--object-store-memory=100000000"]
        cluster.run(index, *RAY, "start", "--disable-usage-stats", *role, *node, *size, env=ENV)
    cluster.run(0, sys.executable, HERE / "ray_driver.py", cluster.folder, env=ENV)
    cluster.assert_one_job([1, 1, 0, 0])
