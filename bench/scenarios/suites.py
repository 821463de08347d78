"""Groups the scenarios into suites, one for each `make compare*` target."""

from harness.scenario import Scenario
from scenarios import core, deepspeed, hosts, model, python

SUITES: dict[str, list[Scenario]] = {
    "core": core.SCENARIOS,
    "python": [*python.SCENARIOS, deepspeed.SCENARIO, model.SCENARIO],
    "hosts": hosts.SCENARIOS,
}
PUBLISHED = [scenario for suite in SUITES.values() for scenario in suite]
BY_NAME = {scenario.name: scenario for scenario in [*PUBLISHED, core.PRODUCT]}
