"""Exceptions that are both allfold's and `torch.distributed.DistBackendError`."""

import copyreg
from typing import Any, cast

from torch.distributed import DistBackendError

from allfold import _errors


class _ErrorType(type):
    """Such a class shares its name with allfold's own, so pickle must find it by its kind.
    A data loader's worker pickles the class of what it raises."""

    _kind: str


def _with_torch_base(kind: str, ours: type[_errors.Error]) -> type[_errors.Error]:
    def reduce(error: _errors.Error) -> tuple[Any, ...]:
        return _restore, (kind, str(error), error.ranks)

    members = {"__module__": "allfold", "__doc__": ours.__doc__, "__reduce__": reduce}
    made: Any = _ErrorType(ours.__name__, (ours, DistBackendError), members | {"_kind": kind})
    return cast(type[_errors.Error], made)


_BY_KIND = {kind: _with_torch_base(kind, ours) for kind, ours in _errors.BY_KIND.items()}
_OTHER = _with_torch_base("", _errors.Error)


def _class_of(kind: str) -> Any:
    return _BY_KIND.get(kind, _OTHER)


copyreg.pickle(_ErrorType, lambda cls: (_class_of, (cls._kind,)))


def _restore(kind: str, message: str, ranks: list[int]) -> _errors.Error:
    error: _errors.Error = _class_of(kind)(message)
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
