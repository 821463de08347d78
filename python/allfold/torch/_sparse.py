"""The all-reduce of a sparse tensor: every rank gathers all entries, and adds them up."""

from typing import Any

import torch
from torch import Tensor

from allfold.torch import _plans, _staging, _streams
from allfold.torch._member import Member, Plan, Step
from allfold.torch._work import Work, seconds


def all_reduce(me: Member, tensor: Tensor, opts: Any) -> Work:
    is_sum = _plans.OP_BY_HASH.get(hash(opts.reduceOp)) == "sum"
    timeout = seconds(opts.timeout)
    if not (is_sum and (tensor.is_cpu or tensor.is_cuda)):
        _gather_and_sum(me, tensor, is_sum, timeout)  # It raises.
    # Its later calls depend on what the first returns, so it needs a thread: if async, and else so
    # that a signal handler's call can wait for all of them.
    # It keeps the program's stream, which the allocator then takes for the new entries' owner.
    stream = _streams.current([tensor])
    work = me.defer(
        "all_reduce", lambda: _gather_and_sum(me, tensor, is_sum, timeout), [tensor], stream
    )
    if not opts.asyncOp:
        me.block_on(work, timeout)
    return work


def _gather_and_sum(me: Member, tensor: Tensor, is_sum: bool, timeout: float | None) -> None:
    counts = torch.empty(me.size, dtype=torch.int64, device="cpu")
    own = tensor.detach().coalesce()

    def gather_counts() -> Plan:
        if not is_sum:
            raise ValueError("a sparse tensor can only be summed")
        _staging.check_device(tensor)
        count = torch.tensor([own._nnz()], device="cpu")
        # The ranks must also agree on how many axes are sparse. Plus one, as ones do not count.
        shape = [own.sparse_dim() + 1, *own.shape]
        return Plan([], [], [], lambda _: [Step(count, counts, shape=shape)])

    def gather_rows(rows: Tensor) -> Tensor:
        whole = rows.new_empty((int(counts.sum()), *rows.shape[1:]))
        lengths = (counts * rows.shape[1:].numel()).tolist()
        plan = Plan([], [], [], lambda _: [Step(rows, whole, counts=lengths, out_counts=lengths)])
        me.collective("all_gather", lambda: plan, is_async=False, timeout=timeout)
        return whole

    me.collective("all_gather", gather_counts, is_async=False, timeout=timeout)
    indices, values = gather_rows(own.indices().t()).t(), gather_rows(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)
    if (stream := _streams.current([tensor])) is not None:
        stream.synchronize()
