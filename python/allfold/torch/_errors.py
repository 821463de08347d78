"""Exceptions that are both allfold's and `torch.distributed.DistBackendError`."""

from typing import Any

from torch.distributed import DistBackendError

from allfold import _errors


def _with_torch_base(kind: str, ours: type[_errors.Error]) -> type[_errors.Error]:
    def reduce(error: _errors.Error) -> tuple[Any, ...]:
        return _restore, (kind, str(error), error.ranks)

    members = {"__module__": "allfold", "__doc__": ours.__doc__, "__reduce__": reduce}
    return type(ours.__name__, (ours, DistBackendError), members)


_BY_KIND = {kind: _with_torch_base(kind, ours) for kind, ours in _errors.BY_KIND.items()}
_OTHER = _with_torch_base("", _errors.Error)


def _restore(kind: str, message: str, ranks: list[int]) -> _errors.Error:
    error = _BY_KIND.get(kind, _OTHER)(message)
    error.ranks = ranks
    return error


def make(kind: str, message: str, ranks: list[int]) -> _errors.Error:
    """The exception for an error of the core."""
    if kind == "Late":
        # Programs look for torch's word, and it is the name of the argument to change.
        message += "\n  The timeout has run out."
    return _restore(kind, message, ranks)


def reworded(error: _errors.Error, message: str) -> _errors.Error:
    other = type(error)(message)
    other.ranks = error.ranks
    return other
