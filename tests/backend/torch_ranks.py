"""Tests whose ranks have a default process group."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

import queued_backend
from forked import fork_ranks
from time_limits import CALL_TIMEOUT

needs_python_backends = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs torch 2.16")


def on_ranks(
    size: int = 3, backend: str = "allfold", ends: Mapping[int, int] = {}
) -> Callable[[Callable[[int], None]], Callable[[], None]]:
    """Turns a function of a rank into a test."""

    def decorate(body: Callable[[int], None]) -> Callable[[], None]:
        def test() -> None:
            def rank_main(rank: int) -> None:
                torch.set_num_threads(1)
                if backend == queued_backend.NAME:
                    queued_backend.install(folder)
                store = FileStore(f"{folder}/store", -1)
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=size, timeout=CALL_TIMEOUT
                )
                body(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()

            with tempfile.TemporaryDirectory() as folder:
                fork_ranks(rank_main, size, ends)

        return test

    return decorate


def new_group(ranks: list[int] | None = None) -> Any:
    """Untyped, since torch's result for a rank outside the group fits none of its own calls."""
    return dist.new_group(ranks)
