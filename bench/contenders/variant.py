"""Runs a contender on a modified case, such as out of place in an in-place comparison."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.case import Case
from harness.scenario import Contender


@dataclass(frozen=True)
class Variant(Contender):
    """A contender on a case that differs from the comparison's."""

    contender: Contender
    changes: Mapping[str, Any]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.contender.name

    def prepare(self) -> Mapping[str, str]:
        return self.contender.prepare()

    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        return self.contender.measure(replace(case, **self.changes), seconds)

    def settings(self, case: Case) -> str:
        own = self.contender.settings(replace(case, **self.changes))
        return f"{own}, out of place" if self.changes.get("in_place") is False else own
