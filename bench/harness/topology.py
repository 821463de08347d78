"""Assigns ranks to cores and to network namespaces. No namespace can reach an outside network."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.case import Link
from harness.jobs import Failure, run
from harness.network import Host, Network, Unavailable

BITS_PER_SECOND: dict[Link, int | None] = {"hosts": None, "gigabit": 10**9}
"""For the links between two hosts."""

# allfold turns BBR off on its own sockets, which is faster on an unshaped link. To be fair, the
# other libraries run without it too. A namespace may use only the system's default, or Reno.
CONGESTION = "/proc/sys/net/ipv4/tcp_congestion_control"
NO_BBR = f"! grep -q bbr {CONGESTION} || echo reno > {CONGESTION}"
ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-ec"]
ONLY_LOOPBACK += [f'ip link set lo up; {NO_BBR}; exec "$@"', "sh"]

_networks: dict[Link, Network] = {}


def hosts_of(link: Link) -> list[Host]:
    """Creates the link's hosts on first use. A link within one host has none."""
    if link not in BITS_PER_SECOND:
        return []
    if link not in _networks:
        try:
            _networks[link] = Network(2, BITS_PER_SECOND[link])
        except Unavailable as error:
            raise Failure(str(error)) from None
        if BITS_PER_SECOND[link] is None:
            for host in _networks[link].hosts:
                run(host.command("sh", "-c", NO_BBR))
    return _networks[link].hosts


def close_networks() -> None:
    while _networks:
        _networks.popitem()[1].close()


def two_cores() -> tuple[int, ...]:
    """Two CPUs that we may use, and that are not threads of one core."""
    cpu_of_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cpu_of_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(cpu_of_core) < 2:
        raise Failure("the comparison needs two cores")
    return tuple(cpu_of_core.values())[:2]


def core_of(rank: int, ranks: int) -> int:
    return two_cores()[rank * 2 // ranks]


def host_of(rank: int, ranks: int, hosts: Sequence[Host]) -> Host:
    """Each host gets an equal share of consecutive ranks."""
    return hosts[rank * len(hosts) // ranks]


def taskset(*cpus: int) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))]


def env(variables: Mapping[str, object]) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in variables.items())]
