"""The all-reduce of a sparse tensor: every rank gathers all entries, and adds them up."""

from typing import Any

import torch
from torch import Tensor

from allfold.torch import _streams, _tensors
from allfold.torch._environment import OP_BY_HASH
from allfold.torch._member import Member
from allfold.torch._work import Work, seconds


def all_reduce(me: Member, tensor: Tensor, opts: Any) -> Work:
    try:
        if OP_BY_HASH.get(hash(opts.reduceOp)) != "sum":
            raise ValueError("a sparse tensor can only be summed")
        _tensors.check_device(tensor)
    except ValueError as cause:
        me.calls.refuse("all_reduce", cause)
    timeout = seconds(opts.timeout)
    # Its later calls depend on what the first returns, so it needs a thread: if async, and else so
    # that a signal handler's call can wait for all of them.
    # It keeps the program's stream, which the allocator then takes for the new entries' owner.
    stream = _streams.current([tensor])
    make = _streams.bound_to(stream, lambda: _gather_and_sum(me, tensor, timeout))
    work: Work = me.calls.defer("all_reduce", make, [tensor], opts)
    return work


def _gather_and_sum(me: Member, tensor: Tensor, timeout: float | None) -> None:
    def gather(
        own: Tensor, whole: Tensor, counts: list[int] | None, shape: list[int] | None
    ) -> None:
        arguments = own, whole, None, None, counts, counts, shape
        me.native.collective("all_gather", None, *arguments, timeout=timeout)

    def gather_rows(rows: Tensor) -> Tensor:
        whole = rows.new_empty((int(counts.sum()), *rows.shape[1:]))
        gather(rows, whole, (counts * rows.shape[1:].numel()).tolist(), None)
        return whole

    own = tensor.detach().coalesce()
    counts = torch.empty(me.size, dtype=torch.int64, device="cpu")
    # The ranks must also agree on how many axes are sparse. Plus one, as ones do not count.
    shape = [own.sparse_dim() + 1, *own.shape]
    gather(torch.tensor([len(own.values())], device="cpu"), counts, None, shape)
    indices, values = gather_rows(own.indices().t()).t(), gather_rows(own.values())
    me.calls.close_ended()
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)
    if (stream := _streams.current([tensor])) is not None:
        stream.synchronize()
