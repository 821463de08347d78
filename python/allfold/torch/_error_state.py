"""Records a group's verdict when a call first raises it, and runs torch's abort hooks."""

import traceback
from collections.abc import Callable

from allfold._errors import Error, VerdictError
from allfold.torch import _errors

# How the error of a cancelled receive ends. It is that receive's alone, and the group still works.
_CANCELLED = "left the group without sending"


class ErrorState:
    """The exception factory of one native group, which remembers the first verdict that it makes.

    It holds no reference to the group, so the two form no cycle.
    """

    def __init__(self) -> None:
        self.verdict: str | None = None
        self.culprits: list[int] = []
        self.hooks: dict[int, Callable[[], None]] = {}

    def __call__(self, kind: str, message: str, ranks: list[int]) -> Error:
        error = _errors.make(kind, message, ranks)
        if isinstance(error, VerdictError) and not message.endswith(_CANCELLED):
            if self.verdict is None:
                self.culprits = ranks
            self.note(kind)
        return error

    def note(self, verdict: str) -> None:
        """The first time, this runs torch's abort hooks. They must not hide the verdict."""
        earlier, self.verdict = self.verdict, self.verdict or verdict
        for hook in list(self.hooks.values()) if earlier is None else []:
            try:
                hook()
            except Exception:
                traceback.print_exc()
