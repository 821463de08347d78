"""What each of `torch.distributed`'s calls computes."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives as functional
from torch.utils._pytree import tree_map_only
from torch_ranks import needs_python_backends, on_ranks

import allfold.torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Wrapper(Tensor):
    """A subclass that has no storage of its own."""

    wrapped: Tensor

    def __new__(cls, wrapped: Tensor) -> Any:
        wrapper = Tensor._make_wrapper_subclass(cls, wrapped.shape, dtype=wrapped.dtype)
        wrapper.wrapped = wrapped
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return op(*tree_map_only(cls, lambda wrapper: wrapper.wrapped, args), **(kwargs or {}))


def every_other(values: Tensor) -> Tensor:
    return torch.stack([values, values], dim=-1)[..., 1]


def in_group_memory(values: Tensor) -> Tensor:
    return allfold.torch.empty(values.shape, dtype=values.dtype).copy_(values)


FORMS: list[Callable[[Tensor], Tensor]] = [
    torch.clone,
    every_other,
    lambda values: values.t().contiguous().t(),
    lambda values: torch._neg_view(-values),
    lambda values: torch.nn.Parameter(values.clone()),
    lambda values: Wrapper(values.clone()),
    in_group_memory,
]


def block(seed: int, rows: int = 2) -> Tensor:
    return torch.arange(rows * 3.0).view(rows, 3) + 100 * seed


def assert_equal(actual: Tensor | list[Tensor], expected: Tensor | list[Tensor]) -> None:
    def values(tensors: Tensor | list[Tensor]) -> Any:
        if isinstance(tensors, list):
            return [values(tensor) for tensor in tensors]
        return tensors.detach().clone().tolist()

    assert values(actual) == values(expected)


def check_collectives(rank: int, group: Any, form: Callable[[Tensor], Tensor], mode: str) -> None:
    def call(collective: Any, *args: Any, **kwargs: Any) -> None:
        work = collective(*args, group=group, async_op=mode != "blocking", **kwargs)
        if mode == "future" and isinstance(work, dist.Work):
            work = work.get_future()
        if mode != "blocking":
            work.wait()

    def room(rows: int = 2) -> Tensor:
        return form(torch.zeros(rows, 3))

    everyone, total = [block(r) for r in range(3)], block(0) + block(1) + block(2)
    call(dist.all_reduce, data := form(block(rank)))
    assert_equal(data, total)
    call(dist.all_reduce_coalesced, several := [form(block(rank)), form(block(rank, 1))])
    assert_equal(several, [total, total[:1]])
    call(dist.reduce, data := form(block(rank)), 1)
    assert_equal(data, total if rank == 1 else block(rank))
    call(dist.broadcast, data := form(block(rank)), 2)
    assert_equal(data, block(2))

    call(dist.all_gather, rooms := [room() for _ in range(3)], form(block(rank)))
    assert_equal(rooms, everyone)
    call(dist.all_gather, rooms := [room(r) for r in range(3)], form(block(rank, rank)))
    assert_equal(rooms, [block(r, r) for r in range(3)])
    call(dist.all_gather_into_tensor, data := room(6), form(block(rank)))
    assert_equal(data, torch.cat(everyone))
    by_rank = [[room(), room(1)] for _ in range(3)]
    call(dist.all_gather_coalesced, by_rank, [form(block(rank)), form(block(rank, 1))])
    assert_equal(by_rank[2], [block(2), block(2, 1)])

    call(dist.reduce_scatter, data := room(rank), [form(block(r, r)) for r in range(3)])
    assert_equal(data, 3 * block(rank, rank))
    call(dist.reduce_scatter_tensor, data := room(), form(torch.cat(everyone) + rank))
    assert_equal(data, 3 * block(rank) + 3)

    rooms = [room() for _ in range(3)]
    call(dist.gather, form(block(rank)), rooms if rank == 1 else None, 1)
    assert_equal(rooms, everyone if rank == 1 else [room()] * 3)
    call(dist.scatter, data := room(), list(map(form, everyone)) if rank == 1 else None, 1)
    assert_equal(data, block(rank))

    rooms = [room(rank + r) for r in range(3)]
    call(dist.all_to_all, rooms, [form(block(3 * rank + r, rank + r)) for r in range(3)])
    assert_equal(rooms, [block(3 * r + rank, rank + r) for r in range(3)])
    given = form(torch.cat([block(rank, r) for r in range(3)]))
    call(dist.all_to_all_single, data := room(3 * rank), given, [rank] * 3, [0, 1, 2])
    assert_equal(data, torch.cat([block(r, rank) for r in range(3)]))
    call(dist.barrier)

    sending = dist.P2POp(dist.isend, form(block(rank)), (rank + 1) % 3, group)
    receiving = dist.P2POp(dist.irecv, data := room(), (rank - 1) % 3, group)
    for work in dist.batch_isend_irecv([receiving, sending]):
        work.wait()
    assert_equal(data, block((rank - 1) % 3))


MODES = ["blocking", "async", "future"]


@on_ranks()
def test_every_collective_on_every_form_of_tensor(rank: int) -> None:
    for index, mode in itertools.product(range(len(FORMS)), MODES):
        # The ranks use different forms, as elements pair up by index alone.
        check_collectives(rank, None, FORMS[(index + rank) % len(FORMS)], mode)
    for mode in MODES:
        with torch.inference_mode():
            check_collectives(rank, None, every_other, mode)


@on_ranks(2)
def test_a_receive_into_a_wrapper_holds_up_no_send(rank: int) -> None:
    works: Any = [dist.irecv(data := Wrapper(torch.zeros(2, 3)), 1 - rank)]
    works.append(dist.isend(block(rank), 1 - rank))
    for work in works:
        work.wait()
    assert_equal(data, block(1 - rank))


@needs_python_backends
@on_ranks(backend="cpu:allfold,cuda:gloo")
def test_a_mixed_group_keeps_its_other_backend(rank: int) -> None:
    group: Any = dist.group.WORLD
    assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
    assert group._get_backend(torch.device("cpu")).name() == "allfold"
    for form, mode in itertools.product(FORMS[:2] + FORMS[-1:], MODES):
        check_collectives(rank, None, form, mode)
    dist.monitored_barrier()


@needs_python_backends
@on_ranks()
def test_split_group(rank: int) -> None:
    split: Any = dist.split_group
    pair = split(split_ranks=[[0, 2]])
    if rank != 1:
        dist.all_reduce(data := torch.tensor(rank + 1), group=pair)
        assert data == 4
    whole = split(split_ranks=[[0, 1, 2]])
    for mode in MODES:
        check_collectives(rank, whole, torch.clone, mode)


@on_ranks()
def test_dtypes_and_ops(rank: int) -> None:
    op: Any = dist.ReduceOp
    expected = {op.SUM: 15, op.AVG: 5, op.PRODUCT: 105, op.MIN: 3, op.MAX: 7}
    for dtype in torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.int64:
        bitwise = {} if dtype.is_floating_point else {op.BAND: 1, op.BOR: 7, op.BXOR: 1}
        for kind, result in (expected | bitwise).items():
            dist.all_reduce(data := torch.tensor(3 + 2 * rank, dtype=dtype), kind)
            assert data == result
    dist.all_reduce(data := torch.ones(1), dist._make_nccl_premul_sum(10.0**rank))  # type: ignore[attr-defined]
    assert data == 111
    small = torch.full((2,), float(rank)).to(torch.float8_e4m3fn)
    dist.all_gather_into_tensor(data := small.new_empty(6), small)
    assert data.float().tolist() == [0, 0, 1, 1, 2, 2]


@on_ranks()
def test_conjugate_views(rank: int) -> None:
    data = torch.tensor([1 + 2j])
    data = data.conj() if rank != 1 else data
    dist.reduce(data, 0)
    assert data.item() == [3 - 2j, 1 + 2j, 1 - 2j][rank]
    dist.all_reduce(parts := torch.tensor([1 + 2j]).conj().imag)
    assert parts.item() == -6


@on_ranks()
def test_in_place_forms_and_coalescing(rank: int) -> None:
    whole = torch.zeros(3, 2)
    whole[rank] = rank + 1
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    assert whole[:, 0].tolist() == [(r + 1) * (3 if r == rank else 1) for r in range(3)]
    outputs = [torch.zeros(3), torch.zeros(6, dtype=torch.int64)]
    with dist._coalescing_manager(async_ops=True) as manager:  # type: ignore[attr-defined]
        dist.all_gather_into_tensor(outputs[0], torch.tensor([rank + 0.5]))
        dist.all_gather_into_tensor(outputs[1], torch.tensor([rank, rank]))
    manager.wait()
    assert [output.tolist() for output in outputs] == [[0.5, 1.5, 2.5], [0, 0, 1, 1, 2, 2]]


@on_ranks()
def test_objects(rank: int) -> None:
    gathered: list[Any] = [None] * 3
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}], 1)
    assert objects == [{"from": 1}]
    if rank == 0:
        dist.send_object_list(["hello"], 2)
    elif rank == 2:
        dist.recv_object_list(gathered := [None], 0)
        assert gathered == ["hello"]


@on_ranks()
def test_sparse_all_reduce(rank: int) -> None:
    dense = [torch.zeros(5, 2) for _ in range(3)]
    dense[0][[1, 3]], dense[2][[3, 4]] = 1.0, 10.0
    for sparse_axes in 1, 2:
        work: Any = dist.all_reduce(data := dense[rank].to_sparse(sparse_axes), async_op=True)
        assert work.get_future().wait()[0].is_sparse
        assert_equal(data.to_dense(), dense[0] + dense[2])
    with pytest.raises(dist.DistBackendError, match="only be summed"):
        dist.all_reduce(data, dist.ReduceOp.MAX)


@on_ranks(2)
def test_functional_collectives(rank: int) -> None:
    group: Any = dist.group.WORLD
    pending = functional.all_reduce(torch.ones(4), "sum", group)
    dist.all_reduce(pending[2:])
    assert pending.tolist() == [2, 2, 4, 4]
    ops: Any = torch.ops._c10d_functional
    own, out = torch.tensor([rank + 1.0]), torch.zeros(2)
    ops.wait_tensor(ops.all_gather_into_tensor_out(own, 2, group.group_name, out=out))
    ops.wait_tensor(ops.all_reduce_(out, "sum", group.group_name))
    assert out.tolist() == [2, 4]


@on_ranks(2)
def test_the_commonest_short_forms_of_a_group(rank: int) -> None:
    group: Any = dist.group.WORLD
    data = torch.tensor([rank + 1.0])
    group.allreduce([data], op=dist.ReduceOp.MAX).wait()
    group.allreduce(data).wait()
    group.broadcast(data.add_(rank), 1).wait()
    group.barrier().wait()
    assert data == 5


@needs_python_backends
@on_ranks(2)
def test_all_short_forms_of_a_group(rank: int) -> None:
    group: Any = dist.group.WORLD
    data = torch.tensor([rank + 1.0])
    group.allreduce([data]).wait()
    group.allreduce(data, dist.ReduceOp.MAX).wait()
    group.reduce(data, 1).wait()
    group.broadcast(data, 1).wait()
    group.allgather(rooms := [torch.zeros(1), torch.zeros(1)], data + rank).wait()
    group.gather(rooms if rank == 0 else [], rooms[rank] * 2, 0).wait()
    group.scatter(data, rooms if rank == 0 else [], 0).wait()
    group.alltoall_base(out := torch.zeros(2), data.repeat(2), [], []).wait()
    group.barrier().wait()
    assert out.tolist() == [12, 14]
