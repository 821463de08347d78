"""Every scenario, by the `make` target that runs it."""

import core_scenarios
import deepspeed_scenarios
import host_scenarios
import model_scenarios
import python_scenarios
from scenario import Scenario

SUITES: dict[str, list[Scenario]] = {
    "core": core_scenarios.SCENARIOS,
    "python": [*python_scenarios.SCENARIOS, deepspeed_scenarios.SCENARIO, model_scenarios.SCENARIO],
    "hosts": host_scenarios.SCENARIOS,
}
PUBLISHED = [scenario for suite in SUITES.values() for scenario in suite]
BY_NAME = {scenario.name: scenario for scenario in [*PUBLISHED, core_scenarios.PRODUCT]}
