"""The native module, from `crates/allfold-py`. Times are in seconds."""

from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, TypeAlias, final, overload

from typing_extensions import Self

__all__ = [
    "MOST_CUDA_AXES",
    "VERSION",
    "Endpoint",
    "Event",
    "Group",
    "Inbox",
    "Memory",
    "Region",
    "Shortcut",
    "Stream",
    "Waiter",
    "Watchers",
    "Work",
    "main",
    "pack",
    "unpack",
]

# Makes an exception from the name of an error's kind, its message and its ranks.
_Exceptions: TypeAlias = Callable[[str, str, list[int]], BaseException]

VERSION: str
MOST_CUDA_AXES: int

def main(itself: list[str], args: list[str]) -> int: ...
def pack(flat: object, parts: Sequence[object], rows: int) -> bool:
    """Cuts each part into `rows` equal pieces, and lays those side by side as the rows of `flat`.

    Returns false, with nothing done, unless all are small, contiguous and on the host.
    """

def unpack(flat: object, parts: Sequence[object], rows: int) -> bool:
    """The reverse of `pack`."""

@final
class Endpoint:
    def __new__(cls, exceptions: _Exceptions, job_rank: int) -> Self: ...

@final
class Group:
    def __new__(
        cls,
        exceptions: _Exceptions,
        *,
        rank: int | None = None,
        size: int | None = None,
        name: str | None = None,
        job: str | None = None,
        store_address: str | None = None,
        timeout: float | None = None,
        store: object = None,
        endpoint: Endpoint | None = None,
        is_joining: bool = False,
    ) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def is_on_one_host(self) -> bool: ...
    @property
    def stream(self) -> Stream: ...
    @property
    def former_ranks(self) -> list[int | None]: ...
    def subgroup(self, exceptions: _Exceptions, name: str, ranks: Iterable[int]) -> Group: ...
    def agree(self, vote: bool) -> bool: ...
    def shrink(self, exceptions: _Exceptions, ranks: Iterable[int] | None) -> Group: ...
    def confirm_dead(self, ranks: Iterable[int]) -> None: ...
    def process_of(self, rank: int) -> tuple[str, int]: ...
    def grow(self, exceptions: _Exceptions) -> Group | None: ...
    def alloc(self, bytes: int) -> Memory: ...
    def collective(
        self,
        name: str,
        stream: Stream | None,
        data: object = None,
        out: object = None,
        op: str | tuple[str, float] | None = None,
        root: int | None = None,
        counts: Iterable[int] | None = None,
        out_counts: Iterable[int] | None = None,
        shape: Sequence[int] | None = None,
        /,
        *,
        timeout: float | None = None,
    ) -> Work | None:
        """Blocks without a stream, and queues the call with one. In place without `out`.
        `timeout` replaces the group's for this call."""

    def all_reduce(self, data: object, op: str | tuple[str, float], /) -> None:
        """A blocking all-reduce in place, in less time than `collective` takes."""

    def refuse(self, name: str, cause: BaseException, is_conflict: bool) -> NoReturn:
        """Refuses an invalid collective: uses up its sequence number, and raises."""

    @overload
    def transfer(
        self, stream: None, is_send: bool, data: object, peer: int | None, tag: int
    ) -> int: ...
    @overload
    def transfer(
        self, stream: Stream, is_send: bool, data: object, peer: int | None, tag: int
    ) -> Work: ...
    def block_on(self, work: Work) -> None:
        """Waits as a blocking call does: an interrupt aborts the group."""

    def set_timeout(self, seconds: float) -> None: ...
    def abort(self, reason: str) -> None: ...
    def leave(self, is_crash: bool) -> None:
        """Leaves at once. Calls that have not ended fail. The peers hear of a crash."""

    def shutdown(self) -> None: ...

@final
class Shortcut:
    """The blocking `dist.all_reduce` of one plain tensor."""

    def __new__(
        cls,
        group: Group,
        watchers: Watchers | None,
        reasons_to_dispatch: set[object],
        options_type: type,
        tensor_types: Sequence[type],
        op_type: type,
        op_by_hash: dict[int, str],
    ) -> Self: ...
    @property
    def calls(self) -> int:
        """How many calls it has made."""

    def all_reduce(self, tensors: object, options: object, /) -> bool:
        """Returns false, with nothing done, for any other kind of call."""

@final
class Watchers:
    """Whether something in torch would see or rewrite a call that went through its dispatcher."""

    def __new__(
        cls,
        default_keys: int,
        tensor_type: type,
        parameter_type: type,
        is_grad_enabled: Callable[[], bool],
    ) -> Self:
        """Raises `LookupError` if this build of torch does not export what it asks."""

    def would_see(self, arguments: object, /) -> bool:
        """For a call that this thread makes now, with the tensors among `arguments`."""

@final
class Work:
    @property
    def source(self) -> int | None: ...
    @property
    def label(self) -> str: ...
    def wait(self, timeout: float | None = None) -> None: ...
    def is_done(self) -> bool: ...
    def waiter(self) -> Waiter:
        """For a wait in Python, so that the clock of a send or a receive runs."""

@final
class Waiter:
    """Its work counts as waited for until this is closed or dropped."""

    def close(self) -> None: ...

@final
class Stream:
    def __new__(cls, exceptions: _Exceptions) -> Self: ...
    def record(self) -> Event: ...
    def wait_event(self, event: Event) -> None: ...
    def synchronize(self, timeout: float | None) -> None: ...

@final
class Event:
    def query(self) -> bool: ...
    def is_wait_owed(self) -> bool: ...
    def synchronize(self, timeout: float | None) -> None: ...
    def elapsed_since(self, start: Event) -> float: ...

@final
class Inbox:
    """A queue of numbers that the core's threads can fill without the GIL."""

    def __new__(cls) -> Self: ...
    def put(self, token: int) -> None: ...
    def put_when_done(self, token: int, work: Work) -> None: ...
    def take(self) -> int: ...

@final
class Region:
    """The bytes of an array."""

    def __new__(cls, array: object) -> Self: ...
    def aliases(self, other: Region) -> bool: ...

@final
class Memory:
    """Group memory, which stays mapped while this lives."""

    @property
    def address(self) -> int: ...
    @property
    def is_borrowed(self) -> bool:
        """Whether a call has borrowed any of it. A failed call keeps its borrow for as long as a
        lost peer may touch the memory."""
