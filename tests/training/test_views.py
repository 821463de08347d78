"""Every call reads and writes a strided view by logical index, and spares its neighbours."""

import pytest
import torch
import torch.distributed as dist

SIZE = 3
ROOT = 1
UNTOUCHED = -1.0

# Each cuts a view of the given rows and columns out of a larger matrix.
LAYOUTS = {
    "block": lambda base, rows, columns: base[1 : rows + 1, 2 : columns + 2],
    "stepped": lambda base, rows, columns: base[::2, 1::2][:rows, :columns],
    "transposed": lambda base, rows, columns: base.T[1 : rows + 1, :columns],
    "dense and transposed": lambda base, rows, columns: base.as_strided(
        (rows, columns), (1, rows), storage_offset=3
    ),
}


class Views:
    """Makes views in one layout, and remembers what lies around them."""

    def __init__(self, layout):
        self.cut = LAYOUTS[layout]
        self.made = []

    def holding(self, values):
        side = 2 * max(values.shape) + 2
        base = torch.full((side, side), UNTOUCHED)
        view = self.cut(base, *values.shape).copy_(values)
        self.made.append((base, view))
        return view

    def like(self, values):
        return self.holding(torch.zeros_like(values))

    def assert_neighbours_untouched(self):
        for base, view in self.made:
            view.fill_(UNTOUCHED)
            assert (base == UNTOUCHED).all(), base


# Each is given the inputs of all ranks, makes one call, and returns the work to wait for, the
# output, and what the output should then hold.


def scatter(views, every, rank, **options):
    output = views.like(every[rank])
    inputs = [views.holding(tensor) for tensor in every] if rank == ROOT else None
    return dist.scatter(output, inputs, ROOT, **options), output, every[rank]


def gather(views, every, rank, **options):
    outputs = [views.like(tensor) for tensor in every] if rank == ROOT else None
    work = dist.gather(views.holding(every[rank]), outputs, ROOT, **options)
    return work, outputs, every if rank == ROOT else None


def broadcast(views, every, rank, **options):
    own = views.holding(every[rank])
    return dist.broadcast(own, ROOT, **options), own, every[ROOT]


def all_reduce(views, every, rank, **options):
    own = views.holding(every[rank])
    return dist.all_reduce(own, **options), own, sum(every)


def reduce(views, every, rank, **options):
    own = views.holding(every[rank])
    return dist.reduce(own, ROOT, **options), own, sum(every) if rank == ROOT else every[rank]


def all_gather(views, every, rank, **options):
    outputs = [views.like(tensor) for tensor in every]
    return dist.all_gather(outputs, views.holding(every[rank]), **options), outputs, every


def all_gather_into_tensor(views, every, rank, **options):
    output = views.like(torch.cat(every))
    work = dist.all_gather_into_tensor(output, views.holding(every[rank]), **options)
    return work, output, torch.cat(every)


def reduce_scatter(views, every, rank, **options):
    expected = sum(every).chunk(SIZE)[rank]
    output = views.like(expected)
    inputs = [views.holding(part) for part in every[rank].chunk(SIZE)]
    return dist.reduce_scatter(output, inputs, **options), output, expected


def reduce_scatter_tensor(views, every, rank, **options):
    expected = sum(every).chunk(SIZE)[rank]
    output = views.like(expected)
    work = dist.reduce_scatter_tensor(output, views.holding(every[rank]), **options)
    return work, output, expected


def all_to_all(views, every, rank, **options):
    expected = [tensor.chunk(SIZE)[rank] for tensor in every]
    outputs = [views.like(part) for part in expected]
    inputs = [views.holding(part) for part in every[rank].chunk(SIZE)]
    return dist.all_to_all(outputs, inputs, **options), outputs, expected


def all_to_all_single(views, every, rank, **options):
    expected = torch.cat([tensor.chunk(SIZE)[rank] for tensor in every])
    output = views.like(expected)
    return dist.all_to_all_single(output, views.holding(every[rank]), **options), output, expected


def send_and_receive(views, every, rank, async_op):
    sent = dist.isend(views.holding(every[rank]), (rank + 1) % SIZE)
    output, source = views.like(every[rank]), (rank - 1) % SIZE
    if async_op:
        dist.irecv(output, source).wait()
    else:
        dist.recv(output, source)
    return sent, output, every[source]


CALLS = [
    scatter,
    gather,
    broadcast,
    all_reduce,
    reduce,
    all_gather,
    all_gather_into_tensor,
    reduce_scatter,
    reduce_scatter_tensor,
    all_to_all,
    all_to_all_single,
    send_and_receive,
]


def call_in_every_layout(call):
    rank = dist.get_rank()
    every = list(torch.arange(SIZE * 6 * 5.0).view(SIZE, 6, 5))
    names = list(LAYOUTS)
    for turn in range(len(names)):
        # At any one time the ranks have different layouts, so memory order can't pair them up.
        views = Views(names[(turn + rank) % len(names)])
        for async_op in [False, True]:
            work, result, expected = call(views, every, rank, async_op=async_op)
            if work is not None:
                work.wait()
            torch.testing.assert_close(result, expected)
        views.assert_neighbours_untouched()


@pytest.mark.parametrize("call", CALLS)
def test_strided_views(ranks, call):
    ranks.run(SIZE, call_in_every_layout, call)
