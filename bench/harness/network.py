"""Emulates several hosts on one machine, as network namespaces on an isolated bridge.

The namespaces are named only inside a private mount namespace, and their commands run in a private
PID namespace. One process holds both, and exits when its stdin closes. So even if the owner is
killed, no interface, name or daemon is left. The tests in tests/hosts use this too.
"""

import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass

INTERFACE = "uplink"
REMOTE_SHELL = "/run/remote-shell"
"""On every host, this does what `ssh HOST COMMAND...` would."""

# After a pause, tbf lets one burst through at once, which would hide a gap of that length. At
# 1 Gbit/s this is a quarter of a millisecond. It holds two of the packets that TCP hands down.
BURST_BYTES = 32 << 10
PACKET_BYTES = 15_000

CLONE_NEWNET = 0x40000000

SWITCH = f"""
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/uts
printf '127.0.0.1 localhost\\n::1 localhost\\n' > /run/hosts
mount --bind /run/hosts /etc/hosts
cat > {REMOTE_SHELL} <<'END'
#!/bin/sh
host=$1
shift
exec nsenter --uts="/run/uts/$host" ip netns exec "$host" sh -c "$*"
END
chmod +x {REMOTE_SHELL}
ip link add switch up type bridge
"""

# The first process inherits orphans, and the kernel reaps them for one that ignores SIGCHLD.
HOLD = "echo ready; exec env --ignore-signal=CHLD cat"


class Unavailable(Exception):
    """This machine or this user cannot make hosts. The message says why."""


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    holder: int
    """The process that holds the network."""

    def command(self, *words: object) -> list[str]:
        """The command line that runs `words` on this host, in the current directory."""
        spaces = f"/proc/{self.holder}/ns"
        return [
            *["nsenter", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"],
            *["nsenter", f"--uts=/run/uts/{self.name}", "ip", "netns", "exec", self.name],
            *["env", f"--chdir={os.getcwd()}", *map(str, words)],
        ]

    def enter(self) -> None:
        """Moves this thread, and those that it starts, to the host's network."""
        with open(f"/proc/{self.holder}/root/run/netns/{self.name}") as space:
            if ctypes.CDLL(None, use_errno=True).setns(space.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.name}")

    def bytes_sent(self) -> int:
        counter = f"/sys/class/net/{INTERFACE}/statistics/tx_bytes"
        return int(subprocess.check_output(self.command("cat", counter)))


class Network:
    """`count` hosts that know each other by name, each sending at most `bits_per_second`."""

    def __init__(self, count: int, bits_per_second: int | None = None) -> None:
        if missing := [tool for tool in ["unshare", "ip", "tc"] if not shutil.which(tool)]:
            raise Unavailable(f"{missing[0]} is missing: install util-linux and iproute2")
        addresses = {f"host{index}": f"10.0.0.{index + 1}" for index in range(count)}
        script = SWITCH + "".join(host_script(*host, bits_per_second) for host in addresses.items())
        spaces = ["--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        self.holder = subprocess.Popen(
            ["unshare", *spaces, "sh", "-ec", script + HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert self.holder.stdout
        if not self.holder.stdout.readline():
            raise Unavailable(f"cannot make network namespaces: {self.holder.communicate()[1]}")
        self.hosts = [Host(name, address, self.holder.pid) for name, address in addresses.items()]

    def close(self) -> None:
        """Ends every command that still runs on the hosts."""
        self.holder.communicate()


def host_script(name: str, address: str, bits_per_second: int | None) -> str:
    """The shell commands that make a host."""
    script = f"""
        echo {address} {name} >> /run/hosts
        touch /run/uts/{name}
        unshare --uts=/run/uts/{name} sh -c 'echo {name} > /proc/sys/kernel/hostname'
        ip netns add {name}
        ip link add {name} up master switch type veth peer name {INTERFACE} netns {name}
        ip -n {name} address add {address}/24 dev {INTERFACE}
        ip -n {name} link set lo up
        ip -n {name} link set {INTERFACE} up
    """
    if bits_per_second:
        # The queue is long enough to drop nothing: TCP holds back while its packets wait there.
        script += f"""
            ip -n {name} link set {INTERFACE} gso_max_size {PACKET_BYTES}
            tc -n {name} qdisc add dev {INTERFACE} root \
                tbf rate {bits_per_second} burst {BURST_BYTES} limit 16m
        """
    return script
