"""CUDA streams for what the backend asks of torch itself: copies, deferred calls and futures.

The core starts a call once the work on the current stream is done, and ends it only when the device
has finished. So no stream needs to wait for a call. For CPU tensors, nothing here touches CUDA.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")

NO_CONTEXT = contextlib.nullcontext()

Stream: TypeAlias = torch.cuda.Stream | None
"""`None` stands for the CPU."""


def current(tensors: Sequence[Tensor]) -> Stream:
    return torch.cuda.current_stream(tensors[0].device) if _are_on_cuda(tensors) else None


def side_stream(tensors: Sequence[Tensor]) -> Stream:
    """A stream from torch's pool, so that what the program has queued does not hold us up."""
    if not _are_on_cuda(tensors):
        return None
    return torch.cuda.Stream(tensors[0].device, priority=-1)  # type: ignore[no-untyped-call]


def after_current(tensors: Sequence[Tensor]) -> Stream:
    """A stream that comes after all that the current one has been given so far."""
    if (stream := side_stream(tensors)) is not None:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
    return stream


def using(stream: Stream) -> contextlib.AbstractContextManager[None]:
    return NO_CONTEXT if stream is None else _using(stream)


def bound_to(stream: Stream, function: Callable[[], _T]) -> Callable[[], _T]:
    """The function, with `stream` current while it runs, whatever the thread."""

    def run() -> _T:
        with using(stream):
            return function()

    return run


@contextlib.contextmanager
def _using(stream: torch.cuda.Stream) -> Iterator[None]:
    # Alone, the second would end by selecting this thread's device, and so make a context on it.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def _are_on_cuda(tensors: Sequence[Tensor]) -> bool:
    return bool(tensors) and tensors[0].is_cuda
