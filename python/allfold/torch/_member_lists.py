"""Finds ranks that give different member lists to one ``new_group``.

Their groups form under different keys of the store, so they would wait for each other until the
time-out. So each rank also keeps a log of its groups in the store, which a waiting rank reads.
"""

import hashlib
import itertools
from typing import Any

from allfold._torch_internals import Store, c10d
from allfold.torch import _errors

_MOST_SHOWN = 16


def store_for(store: Store, ranks: list[int]) -> Store:
    """Torch numbers its groups as they are made, so ranks that list different members would share
    keys in the store. A prefix with a hash of the members keeps them apart."""
    prefixed: Store = c10d.PrefixStore(f"members {_digest(ranks)}", store)
    return prefixed


def _digest(ranks: list[int]) -> str:
    return hashlib.blake2b(repr(ranks).encode(), digest_size=8).hexdigest()


class MemberLists:
    """The logs of the groups that are made under one default group."""

    def __init__(self, store: Store, rank: int) -> None:
        """Call this before the default group forms. Torch numbers groups anew for each default
        group, and once that has formed, no rank has a line left from an earlier one."""
        self._store = c10d.PrefixStore("member lists", store)
        self._rank = rank
        self._store.set(str(rank), "\n")

    def watching(self, store: Store, name: str, ranks: list[int]) -> Any:
        """Logs a group, and returns its `store` in a form that raises if a member disagrees."""
        shown = f"{ranks[:_MOST_SHOWN]}{' and more' * (len(ranks) > _MOST_SHOWN)}"
        self._store.append(str(self._rank), f"{name!r}\t{_digest(ranks)}\t{shown}\n")
        return _WatchedStore(store, self._store, name, ranks, self._rank, shown)


class _WatchedStore:
    def __init__(
        self, store: Any, logs: Store, name: str, ranks: list[int], rank: int, shown: str
    ) -> None:
        self.underlying_store, self.append, self.get = store, store.append, store.get
        self._logs, self._name, self._digest = logs, repr(name), _digest(ranks)
        self._own = f"rank {rank} lists {shown}"
        members, after = list(enumerate(ranks)), ranks.index(rank) + 1
        self._others = itertools.cycle(members[after:] + members[: after - 1])

    def add(self, key: str, amount: int) -> int:
        # The core adds zero to poll. Each poll looks at one member, to spare the store.
        if amount == 0:
            self._check(*next(self._others))
        return int(self.underlying_store.add(key, amount))

    def _check(self, group_rank: int, rank: int) -> None:
        for line in self._logs.get(str(rank)).decode().strip().splitlines():
            name, digest, shown = line.split("\t")
            if name == self._name and digest != self._digest:
                message = (
                    f"the ranks give different members to torch's group {name}: {self._own}, and "
                    f"rank {rank} lists {shown}; all ranks must call new_group in one order, with "
                    "the same lists"
                )
                raise _errors.make("Mismatch", message, [group_rank])
