"""Standing in for Gloo keeps the protection that Gloo was asked for."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch_ranks import on_ranks

import allfold


def stand_in(**variables):
    os.environ.update(ALLFOLD_REPLACE_GLOO="1", ALLFOLD_LINK="tcp", **variables)


def listening_addresses():
    """This process's, as the kernel writes them."""
    links = [path.readlink().name for path in Path("/proc/self/fd").iterdir() if path.exists()]
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for it in tables if it.exists() for row in it.read_text().splitlines()[1:]]
    listeners = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return {row[1].split(":")[0] for row in listeners}


@on_ranks(2)
def test_tls_that_gloo_was_asked_for_is_not_dropped(rank):
    stand_in(GLOO_DEVICE_TRANSPORT="TCP_TLS")
    for variable, value in ("ALLFOLD_TLS", "1"), ("ALLFOLD_SECRET", "known to this test alone"):
        with pytest.raises(allfold.InvalidError, match="ALLFOLD_TLS=1 and the same ALLFOLD_SECRET"):
            dist.new_group(backend="gloo")
        os.environ[variable] = value
    dist.all_reduce(data := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert data == 2


@on_ranks(2, backend="gloo")
def test_the_interface_that_gloo_was_given_is_the_only_one(rank):
    stand_in(GLOO_SOCKET_IFNAME="lo")
    dist.all_reduce(torch.ones(1), group=(group := dist.new_group(backend="gloo")))
    assert group.name() == "allfold"
    assert {"0100007F"} <= listening_addresses() <= {"0100007F", "0" * 24 + "01000000"}
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(allfold.Error, match="absent0"):
        dist.new_group(backend="gloo")
