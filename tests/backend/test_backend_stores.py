"""Ranks meet through each kind of torch's stores, with and without the second, TCP exchange."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

import allfold
from allfold import _errors, _native
from time_limits import CALL_TIMEOUT_S

KINDS = ["tcp", "file", "hash", "prefix"]


def open_store(kind: str, folder: Path) -> dist.Store:
    if kind == "file":
        return dist.FileStore(str(folder / "store"))
    if kind == "hash":
        return dist.HashStore()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    return store if kind == "tcp" else dist.PrefixStore("a", dist.PrefixStore("b", store))


def join(store: dist.Store, rank: int, size: int, timeout: float = CALL_TIMEOUT_S) -> _native.Group:
    return _native.Group(_errors.make, rank=rank, size=size, store=store, timeout=timeout)


@pytest.mark.parametrize("link", ["", "tcp"])
@pytest.mark.parametrize("kind", KINDS)
def test_groups_of_several_sizes_form_after_a_failure(
    kind: str, link: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("ALLFOLD_LINK", link)
    store = open_store(kind, tmp_path)
    with pytest.raises(allfold.Error, match="ranks 0, 2 did not join"):
        join(store, 1, 3, timeout=0.05)
    for size in 3, 2, 3:
        with ThreadPoolExecutor(size) as pool:
            groups = list(pool.map(join, [store] * size, range(size), [size] * size))
        assert [(group.rank, group.size) for group in groups] == [(r, size) for r in range(size)]
