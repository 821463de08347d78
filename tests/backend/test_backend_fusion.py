"""The small tensors of a coalesced call share one exchange, with the same bits and checks."""

import re

import pytest
import torch
import torch.distributed as dist
from torch_ranks import new_group, on_ranks

import allfold

SIZE = 3
# Two dtypes, one tensor that is too large to fuse, and enough to fill a second batch.
SHAPES = [(3,), (2, 5), (), (0, 4), (20_000,), (1, 7), *[(2_500,)] * 30]
DTYPES = [torch.float32, torch.bfloat16]


def draw(rank, blocks=None):
    generator = torch.Generator().manual_seed(rank)
    shapes = [shape if blocks is None else (blocks, *shape) for shape in SHAPES]
    return [torch.randn(s, generator=generator).to(dtype) for s in shapes for dtype in DTYPES]


def strided(tensors):
    return [torch.stack([tensor, tensor], -1)[..., 0] for tensor in tensors]


def blank(blocks=None):
    return [torch.zeros_like(tensor) for tensor in draw(0, blocks)]


def next_number():
    work = dist.barrier(async_op=True)
    work.wait()
    return int(re.search(r"#(\d+)", work.call.label)[1])


def all_reduce(rank, form):
    tensors = form(draw(rank))
    return tensors, [lambda t=t: dist.all_reduce(t, dist.ReduceOp.AVG) for t in tensors]


def all_gather(rank, form):
    pairs = list(zip(outputs := form(blank(SIZE)), form(draw(rank)), strict=True))
    return outputs, [lambda pair=pair: dist.all_gather_into_tensor(*pair) for pair in pairs]


def reduce_scatter(rank, form):
    pairs = list(zip(outputs := form(blank()), form(draw(rank, SIZE)), strict=True))
    return outputs, [lambda pair=pair: dist.reduce_scatter_tensor(*pair) for pair in pairs]


@on_ranks(SIZE)
def test_the_bits_are_those_of_separate_calls(rank):
    for make in all_reduce, all_gather, reduce_scatter:
        expected, calls = make(rank, list)
        for call in calls:
            call()
        # The ranks' strides need not agree.
        for form, is_async in (list, False), (strided if rank else list, True):
            results, calls = make(rank, form)
            first = next_number()
            with dist._coalescing_manager(async_ops=is_async) as manager:
                for call in calls:
                    call()
            manager.wait()
            assert next_number() - first - 1 <= 8 < len(calls)
            torch.testing.assert_close(results, expected, rtol=0, atol=0)


@on_ranks(SIZE)
def test_gathering_into_lists(rank):
    by_rank = [blank() for _ in range(SIZE)]
    first = next_number()
    dist.all_gather_coalesced([row[::2] for row in by_rank], draw(rank)[::2])
    assert next_number() - first - 1 == 5
    for source, row in enumerate(by_rank):
        torch.testing.assert_close(row[::2], draw(source)[::2], rtol=0, atol=0)


@on_ranks(2)
def test_each_shape_is_compared(rank):
    for shapes in [
        ([(2,), (4,)], [(4,), (2,)]),
        ([(2, 3), (4,)], [(3, 2), (4,)]),
        ([(0,), (1,)], [(1,), (0,)]),
        ([(2, 2), (3,)], [(2,), (2,), (3,)]),
        ([(2,), (4,)], [(6,)]),
        ([(2,), (20_000,), (4,)], [(2,), (4,), (20_000,)]),
    ]:
        tensors = [torch.ones(shape) for shape in shapes[rank]]
        with pytest.raises(allfold.MismatchError):
            dist.all_reduce_coalesced(tensors, group=new_group())
        assert all(tensor.eq(1).all() for tensor in tensors)
    dist.all_reduce_coalesced([torch.ones([(1, 3), (3,)][rank]), torch.ones(2)])


@on_ranks(2)
def test_outputs_of_wrong_lengths_are_refused_though_they_add_up(rank):
    with pytest.raises(allfold.InvalidError), dist._coalescing_manager():
        dist.all_gather_into_tensor(torch.zeros(2), torch.ones(2))
        dist.all_gather_into_tensor(torch.zeros(6), torch.ones(2))


@on_ranks(2)
def test_entries_that_overlap_are_refused_at_any_size(rank):
    small, large = torch.ones(4), torch.ones(20_000)
    for tensors in [small, small[1:]], [large, small, large[-4:]], [large[::2], large]:
        with pytest.raises(allfold.ConflictError, match="entries 0 and . of the list overlap"):
            dist.all_reduce_coalesced(tensors)
    with pytest.raises(allfold.ConflictError), dist._coalescing_manager():
        dist.all_gather_into_tensor(large[:8], small)
        dist.all_gather_into_tensor(large[8:24], large[:8])
    assert small.eq(1).all() and large.eq(1).all()

    dist.all_reduce_coalesced([small[::2], small[1::2]])
    whole, other = torch.full((4,), rank + 1.0), torch.zeros(4)
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(whole, whole[2 * rank :][:2])
        dist.all_gather_into_tensor(other, small[:2])
    assert (whole.tolist(), other.tolist()) == ([1, 1, 2, 2], [2] * 4)


@on_ranks(2)
def test_a_fused_call_keeps_its_order_with_others_on_its_tensors(rank):
    first, second = torch.ones(3), torch.ones(2)
    works = [dist.all_reduce(first, async_op=True)]
    works.append(dist.group.WORLD.allreduce_coalesced([first, second]))
    works.append(dist.all_reduce(second, async_op=True))
    for work in works:
        work.wait()
    assert (first.tolist(), second.tolist()) == ([4] * 3, [4] * 2)
