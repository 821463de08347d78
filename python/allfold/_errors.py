"""The exceptions."""

from collections.abc import Sequence


class Error(RuntimeError):
    """Any error of allfold's."""

    ranks: Sequence[int] = ()
    """The ranks at fault, as the failed group numbers them: for a verdict, or a missing quorum."""


class VerdictError(Error):
    """The group has failed, and refuses all further calls with this same error."""


class DeadError(VerdictError):
    """A rank's process ended."""


class UnreachableError(VerdictError):
    """A rank closed its connection or stopped its heartbeat: it is frozen or cut off."""


class LateError(VerdictError):
    """A rank is alive, but did not make the call before its deadline."""


class MismatchError(VerdictError):
    """The ranks made different calls."""


class AbortedError(VerdictError):
    """A rank aborted, was interrupted in a blocking call, or left while others needed it."""


class ExcludedError(VerdictError):
    """The group has been re-formed without this rank."""


class NoQuorumError(Error):
    """Too few ranks can be reached to re-form the group. The call can be made again."""


class InvalidError(Error, ValueError):
    """An argument or a setting was refused."""


class ConflictError(Error):
    """An array is in use by a call that is not ordered with this use."""


class TimedOutError(Error):
    """A timed wait ran out. What it waited for is still running."""


class DeviceError(Error):
    """There is no CUDA driver or no such device, or a call to the driver failed."""


BY_KIND: dict[str, type[Error]] = {
    "Dead": DeadError,
    "Unreachable": UnreachableError,
    "Late": LateError,
    "Mismatch": MismatchError,
    "Aborted": AbortedError,
    "Excluded": ExcludedError,
    "NoQuorum": NoQuorumError,
    "Invalid": InvalidError,
    "Conflict": ConflictError,
    "TimedOut": TimedOutError,
    "Device": DeviceError,
}

# Tracebacks and pickles then have the public name.
for _class in [Error, VerdictError, *BY_KIND.values()]:
    _class.__module__ = "allfold"


def make(kind: str, message: str, ranks: list[int]) -> Error:
    """The exception for an error of the core."""
    error = BY_KIND.get(kind, Error)(message)
    error.ranks = ranks
    return error
