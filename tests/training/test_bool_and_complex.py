"""Every reduction gives bool and complex tensors the right values, or a clear error."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

SIZE = 3
COMPLEX = [torch.complex64, torch.complex128]


def all_reduce(tensor, op):
    dist.all_reduce(tensor, op)
    return tensor


def async_all_reduce(tensor, op):
    dist.all_reduce(tensor, op, async_op=True).wait()
    return tensor


def reduce(tensor, op):
    copies = [tensor.clone() for _ in range(SIZE)]
    for root, copy in enumerate(copies):
        dist.reduce(copy, root, op)
    return copies[dist.get_rank()]


def reduce_scatter(tensor, op):
    output = torch.empty_like(tensor)
    dist.reduce_scatter(output, [tensor.clone() for _ in range(SIZE)], op)
    return output


def reduce_scatter_tensor(tensor, op):
    output = torch.empty_like(tensor)
    dist.reduce_scatter_tensor(output, tensor.repeat(SIZE), op)
    return output


# Each leaves the whole result on every rank.
REDUCTIONS = [all_reduce, async_all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]


def reduce_in_every_way(inputs, op_names):
    own = inputs[dist.get_rank()]
    return {
        reduction.__name__: {op: reduction(own.clone(), getattr(ReduceOp, op)) for op in op_names}
        for reduction in REDUCTIONS
    }


def assert_reduces_to(ranks, inputs, expected_by_op):
    results = ranks.run(SIZE, reduce_in_every_way, inputs, list(expected_by_op))
    expected = {reduction.__name__: expected_by_op for reduction in REDUCTIONS}
    torch.testing.assert_close(results, [expected] * SIZE)
    return results


def test_bool(ranks):
    truth_table = torch.cartesian_prod(*[torch.tensor([False, True])] * SIZE).T.contiguous()
    some, every, odd = truth_table.any(0), truth_table.all(0), truth_table.sum(0) % 2 == 1
    expected = {"SUM": some, "MAX": some, "BOR": some, "BXOR": odd}
    expected |= {"PRODUCT": every, "MIN": every, "BAND": every}
    for result in assert_reduces_to(ranks, truth_table, expected):
        for by_op in result.values():
            assert by_op["SUM"].view(torch.uint8).max() == 1, "true must be stored as 1"


def complex_values(dtype):
    return torch.randn(SIZE, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_complex(ranks, dtype):
    inputs = complex_values(dtype)
    assert_reduces_to(ranks, inputs, {"SUM": inputs.sum(0), "AVG": inputs.mean(0)})


def refuse_then_sum(dtype):
    own = complex_values(dtype)[dist.get_rank()]
    for reduction in REDUCTIONS:
        for op in ["MIN", "MAX", "BAND", "BOR", "BXOR"]:
            # Torch refuses some of these itself, before any backend sees them.
            with pytest.raises((ValueError, dist.DistError), match="(?i)complex"):
                reduction(own, getattr(ReduceOp, op))
    return all_reduce(own, ReduceOp.SUM)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_ops_without_a_meaning_for_complex_are_refused_and_the_group_goes_on(ranks, dtype):
    expected = complex_values(dtype).sum(0)
    torch.testing.assert_close(ranks.run(SIZE, refuse_then_sum, dtype), [expected] * SIZE)
