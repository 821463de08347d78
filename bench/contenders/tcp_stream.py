"""A plain TCP stream between two hosts, which shows the most that their link can carry."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.case import Case
from harness.jobs import first_answer, python_driver
from harness.scenario import Contender
from harness.topology import hosts_of


@dataclass(frozen=True)
class TcpStream(Contender):
    """Sends, in both directions at once, as many bytes as an all-reduce on two hosts must."""

    name: str = "The wire"

    def prepare(self) -> Mapping[str, str]:
        return {}

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        hosts, driver = hosts_of(case.link), python_driver("tcp_driver")
        commands = [
            host.command(*driver, side, hosts[0].address, case.size)
            for host, side in zip(hosts, ["listen", "connect"], strict=True)
        ]
        return {self.name: first_answer(*commands)["median_us"]}
