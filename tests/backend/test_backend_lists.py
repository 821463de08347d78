"""Lists of tensors are used where they are, and give the results of a flat copy."""

import random
import resource

import pytest
import torch
import torch.distributed as dist
from torch_ranks import new_group, on_ranks

import allfold.torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZE = 3
LENGTHS = [0, 1, 7, 300, 5_000, 70_000, 400_000]


def values(seed, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed))


def placed(tensors, random):
    """Copies that lie apart, end to end, backwards, strided, or in group memory."""
    lengths = [len(tensor) for tensor in tensors]
    rooms = random.choice(
        [
            lambda: [torch.empty(n) for n in lengths],
            lambda: torch.empty(sum(lengths)).split(lengths),
            lambda: torch.empty(sum(lengths)).split(lengths[::-1])[::-1],
            lambda: [torch.empty(n, random.choice([1, 2]))[:, 0] for n in lengths],
            lambda: allfold.torch.empty(sum(lengths)).split(lengths),
            lambda: [random.choice([allfold.torch.empty, torch.empty])(n) for n in lengths],
        ]
    )()
    return [room.copy_(tensor) for room, tensor in zip(rooms, tensors, strict=True)]


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_seeded_lists_give_the_bits_of_flat_tensors(link, monkeypatch):
    if link == "tcp":
        monkeypatch.setenv("ALLFOLD_LINK", link)

    @on_ranks(SIZE)
    def run(rank):
        def call(function, *args):
            work = function(*args, async_op=own.random() < 0.5)
            assert work is None or work.wait() is not False

        def same(actual, expected):
            assert all(a.equal(b) for a, b in zip(actual, expected, strict=True)), seed

        for seed in range(25):
            common, own = random.Random(seed), random.Random(seed * SIZE + rank)
            lengths = (
                common.choices(LENGTHS, k=SIZE) if seed % 2 else [common.choice(LENGTHS)] * SIZE
            )
            blocks = [
                [values(r * SIZE + to, n) for to, n in enumerate(lengths)] for r in range(SIZE)
            ]
            diagonal = [blocks[r][r] for r in range(SIZE)]
            dist.all_reduce(total := torch.cat(blocks[rank]))
            totals = total.split(lengths)

            rooms = placed([torch.zeros(n) for n in lengths], own)
            given = own.choice([diagonal[rank], rooms[rank]]).copy_(diagonal[rank])
            call(dist.all_gather, rooms, given)
            same(rooms, diagonal)

            inputs = placed(blocks[rank], own)
            room = own.choice([inputs[rank], torch.zeros(lengths[rank])])
            call(dist.reduce_scatter, room, inputs)
            same([room], [totals[rank]])

            rooms = placed([torch.zeros(lengths[rank])] * SIZE, own)
            call(dist.all_to_all, rooms, placed(blocks[rank], own))
            same(rooms, [blocks[r][rank] for r in range(SIZE)])

            root, rooms = seed % SIZE, placed([torch.zeros(n) for n in lengths], own)
            call(dist.gather, diagonal[rank], rooms if rank == root else None, root)
            same(rooms, diagonal if rank == root else map(torch.zeros_like, rooms))
            room, inputs = torch.zeros(lengths[rank]), placed(blocks[root], own)
            call(dist.scatter, room, inputs if rank == root else None, root)
            same([room], [blocks[root][rank]])

            call(dist.all_reduce_coalesced, inputs := placed(blocks[rank], own))
            same(inputs, totals)

    run()


@on_ranks(2)
def test_a_list_takes_no_memory_for_a_copy(rank):
    def peak_mib():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    own, blocks = torch.ones(16 << 20), [torch.ones(16 << 20) for _ in range(2)]
    before = peak_mib()
    dist.all_gather(blocks, own)
    dist.reduce_scatter(own, blocks, async_op=True).wait()
    assert own[-1] == 2 and peak_mib() - before < 48


@on_ranks(2)
def test_an_async_call_on_a_list_returns_while_earlier_ones_have_its_tensors(rank):
    side, data, rooms = new_group(), torch.ones(2), [torch.zeros(2), torch.zeros(2)]
    if rank == 1:
        dist.barrier(side)
    dist.all_reduce(data, async_op=True)
    dist.all_gather(rooms, data, async_op=True)
    last = dist.all_reduce(rooms[1], async_op=True)
    if rank == 0:
        dist.barrier(side)
    last.wait()
    assert [room.tolist() for room in rooms] == [[2, 2], [4, 4]]


@pytest.mark.parametrize("length", [2, 200_000])
def test_lists_that_overlap_behave_as_if_copied(length):
    @on_ranks(2)
    def run(rank):
        def block(value):
            return torch.full((length,), float(value))

        def firsts(tensors):
            assert all((tensor == tensor[0]).all() for tensor in tensors)
            return [tensor[0].item() for tensor in tensors]

        dist.all_gather(rooms := [block(0)] * 2, block(rank + 1))
        assert firsts(rooms) == [2, 2]
        dist.all_gather(rooms := [block(rank + 1), block(0)], rooms[0])
        assert firsts(rooms) == [1, 2]
        dist.all_to_all(rooms := [block(10 * rank), block(10 * rank + 1)], rooms)
        assert firsts(rooms) == [rank, 10 + rank]
        dist.reduce_scatter(data := block(rank + 1), [data, data])
        assert firsts([data]) == [3]
        inputs = [block(1), block(10)]
        dist.reduce_scatter(inputs[0], inputs, async_op=True).wait()
        assert firsts(inputs) == [[2, 20][rank], 10]

    run()


@on_ranks(2)
def test_a_block_that_is_also_another_ranks_cannot_be_reduced_in_place(rank):
    data = torch.ones(100_000)
    with pytest.raises(allfold.InvalidError, match="overlap"):
        dist.reduce_scatter_tensor(data, data.expand(2, -1))


@on_ranks(2)
def test_a_list_is_borrowed_tensor_by_tensor(rank):
    other, rows = new_group(), torch.zeros(3, 4)
    work = dist.all_gather([rows[0], rows[2]], torch.ones(4), async_op=True)
    dist.all_reduce(rows[1], group=other)
    with pytest.raises(allfold.ConflictError, match="all_gather #1"):
        dist.all_reduce(rows[2, 1:2], group=other)
    work.wait()
    assert rows[:, 0].tolist() == [1, 0, 1]


@on_ranks(2)
def test_a_list_of_several_types_is_refused(rank):
    with pytest.raises(allfold.InvalidError, match="one dtype"):
        dist.group.WORLD.allgather([[torch.zeros(2), torch.zeros(2).int()]], [torch.ones(2)])
    dist.barrier()
