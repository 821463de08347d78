"""Functional collectives, and their gradients, match one process."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

SIZE = 3


def values(rank):
    """Small whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-9, 10, (2 * SIZE, SIZE), generator=generator).float()


def call_each():
    group = dist.group.WORLD
    own = values(dist.get_rank())
    pair = [own, own[:SIZE] * 2]
    # Nothing waits until every call is in flight.
    results = {
        "sum": funcol.all_reduce(own, "sum", group),
        "avg": funcol.all_reduce(own, "avg", group),
        "max of a transpose": funcol.all_reduce(own.T, "max", group),
        "broadcast": funcol.broadcast(own, 1, group),
        "gather rows": funcol.all_gather_tensor(own, 0, group),
        "gather columns": funcol.all_gather_tensor(own, 1, group),
        "scatter rows": funcol.reduce_scatter_tensor(own, "sum", 0, group),
        "scatter columns": funcol.reduce_scatter_tensor(own, "sum", 1, group),
        "all to all": funcol.all_to_all_single(own, None, None, group),
        "rotate": funcol.permute_tensor(own.flatten(), [1, 2, 0], group),
        "sums": funcol.all_reduce_coalesced(pair, "sum", group),
        "gathers": funcol.all_gather_into_tensor_coalesced(pair, group),
        "scatters": funcol.reduce_scatter_tensor_coalesced(pair, "sum", [0, 0], group),
        "chained": funcol.all_reduce(funcol.all_reduce(own, "sum", group), "sum", group),
        "input": own,
    }
    return {name: used(result) for name, result in results.items()}


def used(result):
    """Plain tensors. The first arithmetic on a result is what waits for it."""
    return [used(tensor) for tensor in result] if isinstance(result, list) else result + 0


def expected_of_each(rank):
    every = [values(other) for other in range(SIZE)]
    total = sum(every)
    return {
        "sum": total,
        "avg": total / SIZE,
        "max of a transpose": torch.stack(every).amax(0).T,
        "broadcast": every[1],
        "gather rows": torch.cat(every),
        "gather columns": torch.cat(every, 1),
        "scatter rows": total.chunk(SIZE)[rank],
        "scatter columns": total.chunk(SIZE, 1)[rank],
        "all to all": torch.cat([tensor.chunk(SIZE)[rank] for tensor in every]),
        "rotate": every[rank - 1].flatten(),
        "sums": [total, total[:SIZE] * 2],
        "gathers": [torch.cat(every), torch.cat([tensor[:SIZE] * 2 for tensor in every])],
        "scatters": [total.chunk(SIZE)[rank], total[rank : rank + 1] * 2],
        "chained": total * SIZE,
        "input": every[rank],
    }


def test_values(ranks):
    expected = [expected_of_each(rank) for rank in range(SIZE)]
    torch.testing.assert_close(ranks.run(SIZE, call_each), expected)


def gradient_through_three_collectives():
    group, rank = dist.group.WORLD, dist.get_rank()
    own = values(rank).requires_grad_()
    gathered = funcol.all_gather_tensor_autograd(own, 0, group)
    scattered = funcol.reduce_scatter_tensor_autograd(gathered * (rank + 1), "sum", 0, group)
    exchanged = funcol.all_to_all_single_autograd(scattered * own, None, None, group)
    (exchanged * values(SIZE + rank)).sum().backward()
    return used(own.grad)


def test_gradients(ranks):
    every = [values(rank).requires_grad_() for rank in range(SIZE)]
    scattered = sum(torch.cat(every) * (rank + 1) for rank in range(SIZE)).chunk(SIZE)
    sent = [(part * own).chunk(SIZE) for part, own in zip(scattered, every, strict=True)]
    for rank in range(SIZE):
        exchanged = torch.cat([pieces[rank] for pieces in sent])
        (exchanged * values(SIZE + rank)).sum().backward(retain_graph=True)

    results = ranks.run(SIZE, gradient_through_three_collectives)
    torch.testing.assert_close(results, [tensor.grad for tensor in every])
