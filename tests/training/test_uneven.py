"""Lists of unequal tensors work, as they do on NCCL."""

import pytest
import torch
import torch.distributed as dist

SIZE = 3

# The shape of what `source` sends to `target`.
SHAPES = {
    "lengths": lambda source, target: (1 + source + 4 * target,),
    "dimensions": lambda source, target: (2 + source,) * target,
    "some empty": lambda source, target: ((source + target) % 3, 4),
    "one silent rank": lambda source, target: (0 if source == 1 else 5 + target,),
    "tiny beside large": lambda source, target: (700_001 if target > source else 1,),
}


def message(shapes, source, target):
    generator = torch.Generator().manual_seed(source * SIZE + target)
    return torch.randint(1, 1000, SHAPES[shapes](source, target), generator=generator)


def finish(work):
    if work is not None:
        work.wait()


def all_to_all(shapes, rank, async_op):
    expected = [message(shapes, source, rank) for source in range(SIZE)]
    outputs = [torch.zeros_like(tensor) for tensor in expected]
    inputs = [message(shapes, rank, target) for target in range(SIZE)]
    finish(dist.all_to_all(outputs, inputs, async_op=async_op))
    return outputs, expected


def all_to_all_single(shapes, rank, async_op):
    expected = [message(shapes, source, rank).flatten() for source in range(SIZE)]
    inputs = [message(shapes, rank, target).flatten() for target in range(SIZE)]
    output = torch.zeros_like(torch.cat(expected))
    splits = [list(map(len, expected)), list(map(len, inputs))]
    finish(dist.all_to_all_single(output, torch.cat(inputs), *splits, async_op=async_op))
    return output, torch.cat(expected)


def all_gather(shapes, rank, async_op):
    expected = [message(shapes, source, 1) for source in range(SIZE)]
    outputs = [torch.zeros_like(tensor) for tensor in expected]
    finish(dist.all_gather(outputs, expected[rank], async_op=async_op))
    return outputs, expected


def reduce_scatter(shapes, rank, async_op):
    parts = [message(shapes, 0, target) for target in range(SIZE)]
    output = torch.zeros_like(parts[rank])
    finish(dist.reduce_scatter(output, [part + rank for part in parts], async_op=async_op))
    return output, sum(parts[rank] + source for source in range(SIZE))


def call_with_all_shapes(call):
    for shapes in SHAPES:
        for async_op in [False, True]:
            torch.testing.assert_close(*call(shapes, dist.get_rank(), async_op))


@pytest.mark.parametrize("call", [all_to_all, all_to_all_single, all_gather, reduce_scatter])
def test_unequal_tensors(ranks, call):
    ranks.run(SIZE, call_with_all_shapes, call)
