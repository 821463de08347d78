from contextlib import closing

import pytest

from harness.network import Network, Unavailable

from .cluster import Cluster, cannot_run


@pytest.fixture
def cluster(tmp_path):
    """Two hosts with no way out. Whatever a test leaves running there ends with them."""
    try:
        network = Network(2)
    except Unavailable as cause:
        cannot_run(str(cause))
    with closing(network):
        yield Cluster(network.hosts, tmp_path)
