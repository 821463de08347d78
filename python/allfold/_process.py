"""What a launcher knows a rank by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    """A rank's process, as it sees itself. Only allfold makes these, and may add fields."""

    host: str
    pid: int
