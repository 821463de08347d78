"""What each of torch's collectives is, in the core's terms. Nothing here makes a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from allfold.torch import _fusion
from allfold.torch._member import Member, Op, Plan, Step
from allfold.torch._staging import Staging, only
from allfold.torch._uses import refuse_overlaps

_OPS = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# An op's hash is the number of its kind, and costs less to read than the kind does.
OP_BY_HASH = {hash(ReduceOp(getattr(ReduceOp, theirs))): ours for theirs, ours in _OPS.items()}


def op_of(opts: Any) -> Op:
    op = opts.reduceOp
    if name := OP_BY_HASH.get(hash(op)):
        return name
    if op.op.name == "PREMUL_SUM":
        return "premul_sum", float(op.__getstate__()[1])
    raise ValueError(f"there is no reduce op {op.op.name}")


def all_reduce(tensor: Tensor, op: Op) -> Plan:
    tensors = [tensor]
    return Plan([], tensors, tensors, lambda to: [Step(to.in_place(tensor), None, op)])


def all_reduce_coalesced(tensors: list[Tensor], opts: Any) -> Plan:
    op = op_of(opts)

    def step(to: Staging, batch: _fusion.Batch) -> Step:
        if len(fused := batch.among(tensors)) == 1:
            return Step(to.in_place(fused[0]), op=op)
        return Step(to.all_in_place(fused), op=op, shape=batch.shape)

    return _coalesced([], tensors, _fusion.batches(tensors), step)


def reduce(me: Member, tensors: list[Tensor], opts: Any) -> Plan:
    op, root = op_of(opts), opts.rootRank
    return _rooted_in_place(only(tensors), me.rank == root, op, root)


def broadcast(me: Member, tensors: list[Tensor], opts: Any) -> Plan:
    return _rooted_in_place(only(tensors), me.rank != opts.rootRank, None, opts.rootRank)


def _rooted_in_place(tensor: Tensor, is_written: bool, op: Op | None, root: int) -> Plan:
    def steps(to: Staging) -> list[Step]:
        return [Step(to.in_place(tensor, is_written), op=op, root=root)]

    reads, writes = ([], [tensor]) if is_written else ([tensor], [])
    return Plan(reads, writes, [tensor], steps)


def all_gather_single(whole: Tensor, own: Tensor) -> Plan:
    return Plan([own], [whole], [whole], lambda to: [_gather_whole(to, whole, own)])


def all_gather_single_coalesced(me: Member, outputs: list[Tensor], inputs: list[Tensor]) -> Plan:
    _check_pairs(outputs, inputs)

    def step(to: Staging, batch: _fusion.Batch) -> Step:
        owns, wholes = batch.among(inputs), batch.among(outputs)
        if len(owns) == 1:
            return _gather_whole(to, wholes[0], owns[0])
        return Step(to.inputs(owns), to.outputs(wholes, me.size), shape=batch.shape)

    batches = _fusion.batches(inputs, me.size, _fusion.fit(inputs, outputs, me.size))
    return _coalesced(inputs, outputs, batches, step)


def _gather_whole(to: Staging, whole: Tensor, own: Tensor) -> Step:
    return Step(to.input(own), to.output(whole), shape=own.shape)


def all_gather(me: Member, lists: list[list[Tensor]], inputs: list[Tensor]) -> Plan:
    """Each input is gathered into its own list, which has a tensor for each rank."""
    _check_pairs(lists, inputs)
    outputs = [tensor for blocks in lists for tensor in blocks]

    def alone(to: Staging, index: int) -> Step:
        blocks, own = lists[index], inputs[index]
        counts, shape = _counts(me, blocks), _common_shape(blocks, own)
        return Step(to.input(own), to.outputs(blocks), None, None, counts, counts, shape)

    def step(to: Staging, batch: _fusion.Batch) -> Step:
        if len(batch.indices) == 1:
            return alone(to, batch.indices[0])
        blocks = [block for row in zip(*batch.among(lists), strict=True) for block in row]
        return Step(to.inputs(batch.among(inputs)), to.outputs(blocks), shape=batch.shape)

    if len(inputs) == 1:
        return Plan(inputs, outputs, outputs, lambda to: [alone(to, 0)], True)
    batches = _fusion.batches(inputs, me.size, _fusion.lists_fit(inputs, lists, me.size))
    return _coalesced(inputs, outputs, batches, step)._replace(packs=True)


def all_gather_coalesced(me: Member, by_rank: list[list[Tensor]], inputs: list[Tensor]) -> Plan:
    if any(len(outputs) != len(inputs) for outputs in by_rank):
        raise ValueError(f"each rank's output list must have {len(inputs)} tensors, as the input")
    return all_gather(me, [list(blocks) for blocks in zip(*by_rank, strict=True)], inputs)


def reduce_scatter_single(own: Tensor, whole: Tensor, opts: Any) -> Plan:
    op = op_of(opts)
    return Plan([whole], [own], [own], lambda to: [_scatter_whole(to, own, whole, op)])


def reduce_scatter_single_coalesced(
    me: Member, outputs: list[Tensor], inputs: list[Tensor], opts: Any
) -> Plan:
    op = op_of(opts)
    _check_pairs(outputs, inputs)

    def step(to: Staging, batch: _fusion.Batch) -> Step:
        owns, wholes = batch.among(outputs), batch.among(inputs)
        if len(owns) == 1:
            return _scatter_whole(to, owns[0], wholes[0], op)
        return Step(to.inputs(wholes, me.size), to.outputs(owns), op, shape=batch.shape)

    batches = _fusion.batches(outputs, me.size, _fusion.fit(outputs, inputs, me.size))
    return _coalesced(inputs, outputs, batches, step)


def _scatter_whole(to: Staging, own: Tensor, whole: Tensor, op: Op) -> Step:
    return Step(to.input(whole), to.output(own), op, shape=own.shape)


def reduce_scatter(me: Member, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Plan:
    op, own, blocks = op_of(opts), only(outputs), only(lists)
    counts, shape = _counts(me, blocks), _common_shape(blocks, own)

    def steps(to: Staging) -> list[Step]:
        return [Step(to.inputs(blocks), to.output(own), op, None, counts, counts, shape)]

    return Plan(blocks, outputs, outputs, steps, True)


def gather(me: Member, lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Plan:
    own, root = only(inputs), opts.rootRank
    if me.rank != root:
        return _off_root(own, False, root)
    blocks = only(lists)
    counts = _counts(me, blocks)

    def steps(to: Staging) -> list[Step]:
        return [Step(to.input(own), to.outputs(blocks), None, root, counts, counts, own.shape)]

    return Plan(inputs, blocks, blocks, steps, True)


def gather_single(me: Member, whole: Tensor, own: Tensor, opts: Any) -> Plan:
    root = opts.rootRank
    if me.rank != root:
        return _off_root(own, False, root)

    def steps(to: Staging) -> list[Step]:
        return [Step(to.input(own), to.output(whole), root=root, shape=own.shape)]

    return Plan([own], [whole], [whole], steps)


def scatter(me: Member, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any) -> Plan:
    own, root = only(outputs), opts.rootRank
    if me.rank != root:
        return _off_root(own, True, root)
    blocks = only(lists)
    counts = _counts(me, blocks)

    def steps(to: Staging) -> list[Step]:
        return [Step(to.inputs(blocks), to.output(own), None, root, counts, counts, own.shape)]

    return Plan(blocks, outputs, outputs, steps, True)


def _off_root(own: Tensor, is_written: bool, root: int) -> Plan:
    def steps(to: Staging) -> list[Step]:
        return [Step(to.in_place(own, is_written), root=root, shape=own.shape)]

    return Plan([], [own], [own], steps) if is_written else Plan([own], [], [], steps)


def all_to_all_single(
    me: Member, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> Plan:
    def counts(tensor: Tensor, rows: Sequence[int]) -> list[int] | None:
        if not rows and tensor.dim() and len(tensor) % me.size:
            raise ValueError(f"{len(tensor)} rows do not split evenly over {me.size} ranks")
        return [count * math.prod(tensor.shape[1:]) for count in rows] or None

    def steps(to: Staging) -> list[Step]:
        given, taken = counts(input, input_rows), counts(output, output_rows)
        return [Step(to.input(input), to.output(output), counts=given, out_counts=taken)]

    return Plan([input], [output], [output], steps)


def all_to_all(me: Member, outputs: list[Tensor], inputs: list[Tensor]) -> Plan:
    given, taken = _counts(me, inputs), _counts(me, outputs)

    def steps(to: Staging) -> list[Step]:
        return [Step(to.inputs(inputs), to.outputs(outputs), counts=given, out_counts=taken)]

    return Plan(inputs, outputs, outputs, steps, True)


def barrier() -> Plan:
    return Plan([], [], [], lambda _: [Step()])


def _coalesced(
    reads: list[Tensor],
    writes: list[Tensor],
    batches: Sequence[_fusion.Batch],
    step: Callable[[Staging, _fusion.Batch], Step],
) -> Plan:
    """One call of the core's for each batch."""

    def steps(to: Staging) -> list[Step]:
        refuse_overlaps(reads, writes)
        return [step(to, batch) for batch in batches]

    return Plan(reads, writes, writes, steps, len(batches) < len(writes))


def _check_pairs(outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(inputs)} inputs, but {len(outputs)} outputs")


def _counts(me: Member, blocks: list[Tensor]) -> list[int]:
    if len(blocks) != me.size:
        raise ValueError(f"the list has {len(blocks)} tensors, but the group has {me.size} ranks")
    return [block.numel() for block in blocks]


def _common_shape(blocks: list[Tensor], own: Tensor) -> Sequence[int] | None:
    """The ranks must agree on a shape unless the list says that theirs differ."""
    return own.shape if all(block.shape == blocks[0].shape for block in blocks) else None
