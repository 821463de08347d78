"""Lets Ctrl-C end a DDP backward pass that waits for a peer.

DDP waits for its buckets in C++, where no signal handler runs. It does so at the end of the pass,
in a callback that it queues once it has started the last bucket. So a wait of ours, queued while
that bucket starts, comes just before.
"""

import weakref
from collections.abc import Callable

from torch import Tensor

from allfold import _native, _torch_internals

# For a DDP without a hook, which does not say which bucket is its last: the elements that it has
# yet to reduce in this step.
_remaining: weakref.WeakKeyDictionary[_native.Group, int] = weakref.WeakKeyDictionary()


def expect_buckets(group: _native.Group, elements: int) -> None:
    _remaining[group] = elements


def notice_future(call: _native.Call, tensors: list[Tensor], wait: Callable[[], None]) -> None:
    """For each future of a call, since any may be a bucket's."""
    if (group := call.group) not in _remaining or call.name != "all_reduce":
        return
    _remaining[group] -= tensors[0].numel()
    if _remaining[group] <= 0:
        del _remaining[group]
        _torch_internals.call_at_end_of_backward(wait)
