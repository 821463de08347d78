"""Every call gives the same bits on CUDA tensors as on CPU tensors."""

import functools
import itertools
import math

import torch
import torch.distributed as dist
from gpu_ranks import DEVICE, Job, on
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map_only

TWO, FOUR = Job(2), Job(4)
JOBS = [
    TWO,
    FOUR,
    Job(2, "pinned", ALLFOLD_CUDA_STAGING="0"),
    Job(4, "tcp", ALLFOLD_LINK="tcp"),
]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
MODES = ["blocking", "async", "future"]


class Wrapper(torch.Tensor):
    def __new__(cls, wrapped):
        wrapper = cls._make_wrapper_subclass(
            cls, wrapped.shape, dtype=wrapped.dtype, device=wrapped.device
        )
        wrapper.wrapped = wrapped
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*tree_map_only(cls, lambda wrapper: wrapper.wrapped, args), **(kwargs or {}))


# Each form takes a shape, and a function that makes random tensors.
def plain(new, rows, width):
    return new(rows, width)


def unaligned(new, rows, width):
    return new(rows * width + 2)[1:-1].view(rows, width)


def every_other(new, rows, width):
    return new(rows, width, 2)[..., 1]


def cropped(new, rows, width):
    return new(rows, width + 3)[:, 1:-2]


def transposed(new, rows, width):
    return new(width, rows).t()


def negative(new, rows, width):
    return torch._neg_view(new(rows, width))


def wrapped(new, rows, width):
    return Wrapper(new(rows, width))


# Each call takes a function that makes a tensor of so many rows, and returns its handles.
def all_reduce(rank, size, make, op=ReduceOp.SUM, **how):
    return [dist.all_reduce(make(size), op, **how)]


def reduce(rank, size, make, **how):
    return [dist.reduce(make(size), size - 1, **how)]


def broadcast(rank, size, make, **how):
    return [dist.broadcast(make(size), 1, **how)]


def all_gather(rank, size, make, **how):
    return [dist.all_gather_into_tensor(make(size), make(1), **how)]


def reduce_scatter(rank, size, make, op=ReduceOp.SUM, **how):
    return [dist.reduce_scatter_tensor(make(1), make(size), op, **how)]


def all_to_all(rank, size, make, **how):
    return [dist.all_to_all_single(make(size), make(size), **how)]


def gather(rank, size, make, **how):
    return [dist.gather(make(1), [make(1) for _ in range(size)] if rank == 1 else None, 1, **how)]


def scatter(rank, size, make, **how):
    return [dist.scatter(make(1), [make(1) for _ in range(size)] if rank == 0 else None, 0, **how)]


def ring(rank, size, make, **how):
    return [dist.irecv(make(size), (rank - 1) % size), dist.isend(make(size), (rank + 1) % size)]


def uneven_all_gather(rank, size, make, **how):
    return [dist.all_gather([make(r) for r in range(size)], make(rank), **how)]


def uneven_reduce_scatter(rank, size, make, **how):
    return [dist.reduce_scatter(make(rank), [make(r) for r in range(size)], **how)]


def uneven_all_to_all(rank, size, make, **how):
    taken, given = ([make(rank + r) for r in range(size)] for _ in range(2))
    rows = list(range(size))
    return [
        dist.all_to_all(taken, given, **how),
        dist.all_to_all_single(make(size * rank), make(sum(rows)), [rank] * size, rows, **how),
    ]


def coalesced(rank, size, make, **how):
    return [dist.all_reduce_coalesced([make(1), make(2)], **how)]


EVEN = [
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    reduce_scatter,
    all_to_all,
    gather,
    scatter,
    ring,
]
CALLS = [*EVEN, uneven_all_gather, uneven_reduce_scatter, uneven_all_to_all, coalesced]


@functools.cache
def random_values(dtype, count):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(count, dtype=dtype, generator=generator)
    return torch.randint(-100, 100, (count,), generator=generator).to(dtype)


def random(shape, dtype, seed):
    """A view of values that are made once, since that takes longer than the calls do."""
    count = math.prod(shape)
    return random_values(dtype, (count | 0xFFFFF) + 4096)[seed : seed + count].view(shape)


def memory_after(call, device, width, dtype, form, mode):
    """The bytes of all tensors afterwards, with the gaps in views."""
    rank, size, made = dist.get_rank(), dist.get_world_size(), []

    def new(*shape):
        made.append(random(shape, dtype, 1000 * rank + len(made)).to(device, copy=True))
        return made[-1]

    for work in call(rank, size, lambda rows: form(new, rows, width), async_op=mode != "blocking"):
        if mode == "future" and isinstance(work, dist.Work):
            work = work.get_future()
        if work is not None:
            work.wait()
    return [tensor.view(-1).view(torch.uint8).to(DEVICE) for tensor in made if tensor.numel()]


def compare(call, width, dtype=torch.float32, form=plain, mode="blocking"):
    """Returns what differs, so that a test can go on and show all that does."""
    case = call, width, dtype, form.__name__, mode
    try:
        expected = memory_after(call, "cpu", width, dtype, form, mode)
        actual = memory_after(call, DEVICE, width, dtype, form, mode)
    except Exception as error:
        raise AssertionError(f"in {case}") from error
    return [
        f"{case}: tensor {index} has {int((a != b).sum())} wrong bytes of {len(a)}, "
        f"from {(first := int((a != b).byte().argmax()))}: "
        f"{a[first : first + 8].tolist()}, not {b[first : first + 8].tolist()}"
        for index, (a, b) in enumerate(zip(actual, expected, strict=True))
        if not torch.equal(a, b)
    ]


def assert_same(differences):
    differences = list(itertools.chain(*differences))
    assert not differences, "\n".join([f"{len(differences)} differ", *differences[:20]])


@on(*JOBS)
def test_every_call_at_several_sizes(rank, size):
    cases = zip(itertools.product(CALLS, [0, 1, 1001, 300_001]), itertools.cycle(MODES))
    assert_same(compare(call, width, mode=mode) for (call, width), mode in cases)


@on(*JOBS)
def test_every_call_on_views_and_wrappers(rank, size):
    forms = [unaligned, every_other, cropped, transposed, negative, wrapped]
    cases = zip(itertools.product(forms, CALLS), itertools.cycle(MODES))
    assert_same(compare(call, 5003, torch.float16, form, mode) for (form, call), mode in cases)


@on(*JOBS)
def test_every_type_with_every_op(rank, size):
    ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    cases = [
        *itertools.product(FLOATS, [*ops, ReduceOp.AVG, dist._make_nccl_premul_sum(0.3)]),
        *itertools.product(INTEGERS, [*ops, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        *itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM, ReduceOp.AVG]),
        *itertools.product([torch.bool], [ReduceOp.SUM, ReduceOp.MIN]),
    ]
    calls = itertools.cycle([all_reduce, all_reduce, all_reduce, all_reduce, reduce_scatter])
    assert_same(
        compare(functools.partial(all_reduce if dtype.is_complex else call, op=op), 20_011, dtype)
        for (dtype, op), call in zip(cases, calls, strict=False)
    )


@on(TWO)
def test_more_axes_than_a_kernel_takes(rank, size):
    def reversed_axes(count):
        def form(new, rows, width):
            return new(*[2] * count).permute(*reversed(range(count)))

        return form

    cases = itertools.product([all_reduce, broadcast, ring], [8, 9, 12], MODES)
    assert_same(compare(call, 0, form=reversed_axes(n), mode=mode) for call, n, mode in cases)


@on(TWO, FOUR)
def test_sparse_all_reduce(rank, size):
    def dense(rank):
        return (
            random((50, 3), torch.float32, rank).round() * (torch.arange(50) % 4 <= rank)[:, None]
        )

    for mode in MODES:
        tensor = dense(rank).to(DEVICE).to_sparse(1)
        work = dist.all_reduce(tensor, async_op=mode != "blocking")
        if mode != "blocking":
            (work.get_future() if mode == "future" else work).wait()
        assert torch.equal(tensor.to_dense().cpu(), sum(map(dense, range(size))))


@on(TWO)
def test_one_end_of_a_transfer_may_be_on_the_cpu(rank, size):
    values = random((300_001,), torch.float32, 0)
    for devices in ("cpu", DEVICE), (DEVICE, "cpu"):
        if rank == 0:
            dist.send(values.to(devices[0]), 1)
        else:
            assert dist.recv(room := torch.zeros_like(values, device=devices[1])) == 0
            assert torch.equal(room.cpu(), values)


@on(*JOBS)
def test_more_than_the_staging_holds(rank, size):
    width = (66 << 20) // 4 // size + 3
    calls = EVEN if size == 2 else [all_reduce, all_gather, reduce_scatter]
    cases = [*itertools.product(calls, [plain]), (all_reduce, cropped)]
    assert_same(compare(call, width, form=form) for call, form in cases)
