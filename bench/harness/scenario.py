"""The types that describe a comparison: contenders, targets, scenarios and tables of times.

Importing this module, or any scenario, needs only the standard library.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from harness.case import MIB, Case

OURS = "allfold"


class Contender(ABC):
    """A program that can be measured. Subclasses are frozen dataclasses."""

    name: str

    @abstractmethod
    def prepare(self) -> Mapping[str, str]:
        """Installs what is missing, and returns the versions of the libraries that it runs."""

    @abstractmethod
    def measure(self, case: Case, seconds: float) -> Mapping[str, float]:
        """Microseconds per call by label: its name, or those of libraries run alternately."""

    def settings(self, case: Case) -> str:
        """What was chosen for this case, if there was a choice."""
        return ""


@dataclass(frozen=True)
class Table:
    """The results of a comparison."""

    sizes: Sequence[int]
    series: Mapping[str, Sequence[Sequence[float]]]
    """By label, size and round. A size that failed has no rounds."""
    baselines: Sequence[str] = ()

    @property
    def peers(self) -> list[str]:
        return [it for it in self.series if not it.startswith(OURS) and it not in self.baselines]

    def rounds(self, label: str, size: int) -> Sequence[float]:
        """Raises `LookupError` if there are none."""
        if size not in self.sizes or not (rounds := self.series[label][self.sizes.index(size)]):
            raise LookupError(f"{label} has no figure for {size} bytes")
        return rounds

    def has(self, label: str, size: int) -> bool:
        return label in self.series and bool(self.series[label][self.sizes.index(size)])

    def paired(self, size: int, combine: Callable[..., float], *labels: str) -> list[float]:
        """Times drift severalfold between rounds, so only those of one round are combined."""
        by_round = zip(*(self.rounds(label, size) for label in labels), strict=True)
        return [combine(*times) for times in by_round]

    def ratios(self, over: str, under: str, size: int) -> list[float]:
        return self.paired(size, lambda a, b: a / b, over, under)

    def best_peer(self, size: int) -> str:
        if not (peers := [peer for peer in self.peers if self.has(peer, size)]):
            raise LookupError(f"no peer has a figure for {size} bytes")
        return min(peers, key=lambda peer: median(self.ratios(peer, OURS, size)))

    def speedup(self, size: int) -> float:
        return median(self.ratios(self.best_peer(size), OURS, size))


@dataclass(frozen=True)
class Target:
    """A figure derived from a table, and the bound that `make compare` checks it against."""

    what: str
    figure: Callable[[Table], float]
    """Raises `LookupError` if the table lacks what it needs."""
    at_least: float = float("-inf")
    at_most: float = float("inf")
    unit: str = "×"
    """With `%`, the figure and its bounds are shares of 1."""
    is_speedup: bool = False
    """Whether the figure only summarises the speed-ups at each size."""


@dataclass(frozen=True)
class Comparison:
    """Contenders that run one after another at each size. Its results are one table."""

    title: str
    case: Case
    sizes: Sequence[int]
    contenders: Sequence[Contender]
    targets: Sequence[Target] = ()
    baselines: Sequence[str] = ()
    """Labels that are shown for reference. No speed-up is taken against them, or against a label
    that starts with `allfold`."""
    rate: str = ""
    """What one call makes, such as `tokens`, if the table should count those per second."""
    has_fixed_sizes: bool = False
    """Whether `--sizes` leaves it alone, as it does one with `NO_SIZE`."""


@dataclass(frozen=True)
class Scenario:
    """Comparisons that are run together, and saved in one file."""

    name: str
    title: str
    comparisons: Sequence[Comparison]
    rounds: int = 3
    seconds: float = 0.03
    """The least time for each measurement."""
    note: str = ""
    max_large_rounds: int = 3
    """For the sizes from 256 MiB, which take most of the time and vary least."""

    def rounds_at(self, size: int) -> int:
        return min(self.rounds, self.max_large_rounds) if size >= 256 * MIB else self.rounds
