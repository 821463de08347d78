"""Whatever watches or rewrites calls in torch's dispatcher finds ours as it finds Gloo's."""

import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch_ranks import needs_python_backends, new_group, on_ranks

import allfold.torch
from time_limits import CALL_TIMEOUT

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

HAS_HOOKS = torch.__version__ >= "2.16"


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.ops.append(op.name())
        return op(*args, **(kwargs or {}))


def own(rank):
    return torch.full((2,), rank + 1.0)


def every_call(group, rank):
    """Each collective that Gloo has too, blocking, then a send and receives. Returns the values."""
    data = [own(rank) for _ in range(8)]
    wholes = [torch.zeros(4) for _ in range(3)]
    lists = [[torch.zeros(2), torch.zeros(2)] for _ in range(2)]
    dist.all_reduce(data[0], group=group)
    dist.all_reduce_coalesced(data[1:3], dist.ReduceOp.MAX, group)
    dist.broadcast(data[3], 1, group)
    dist.reduce(own(rank), 0, group=group)
    dist.all_gather(lists[0], own(rank), group)
    dist.all_gather_into_tensor(wholes[0], own(rank), group)
    dist.reduce_scatter_tensor(data[4], wholes[0], group=group)
    dist.gather(own(rank), lists[1] if rank == 0 else None, 0, group)
    dist.scatter(data[5], lists[0] if rank == 1 else None, 1, group)
    dist.all_to_all_single(wholes[1], wholes[0] + rank, group=group)
    with dist._coalescing_manager(group):
        dist.all_gather_into_tensor(wholes[2], own(rank), group)
    dist.barrier(group)
    if rank == 0:
        dist.send(own(7), 1, group)
        dist.send(own(8), 1, group)
    else:
        assert dist.recv(data[6], 0, group) == dist.recv(data[7], None, group) == 0
    return [tensor.tolist() for tensor in [*data, *wholes, *lists[0], *lists[1]]]


def a_mode(make_group, rank):
    group = make_group()
    with Log() as log:
        values = every_call(group, rank)
    assert len(log.ops) == 14
    return log.ops, values


def the_profiler(make_group, rank):
    group = make_group()
    with torch.autograd.profiler.profile() as profile:
        values = every_call(group, rank)
    ops = [event.name for event in profile.function_events if event.name.startswith("c10d::")]
    assert len(ops) == 14
    return ops, values


def a_mode_on_one_thread(make_group, rank):
    group = make_group()
    dist.all_reduce(own(rank), group=group)

    def logged():
        with Log() as log:
            dist.all_reduce(own(rank), group=group)
        return log.ops

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(logged).result()


def comm_debug_mode(make_group, rank):
    group = make_group()
    with CommDebugMode() as mode:
        dist.all_reduce(own(rank), group=group)
    assert mode.get_total_counts() == 1
    return mode.get_comm_counts()


def the_registry_of_work(make_group, rank):
    group, side, data = make_group(), make_group(), own(rank)
    if rank == 1:
        dist.barrier(side)
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(data, group=group, async_op=True)
        registered = c10d._get_work_registry_size()
        if rank == 0:
            dist.barrier(side, async_op=True).wait()
        total = functional.wait_tensor(data).tolist()
        dist.all_reduce(data, group=group, async_op=True).wait()
        dist.all_reduce(data, group=group)
    assert total == [3, 3] and registered == 1
    return functional.wait_tensor(data).tolist(), c10d._get_work_registry_size()


def tracing(make_group, rank):
    group = make_group()

    def double_the_sum(data):
        dist.all_reduce(data := data.clone(), group=group)
        return data * 2

    graphs = [make_fx(double_the_sum, tracing_mode=it)(own(rank)) for it in ("real", "fake")]
    graphs.append(make_fx(double_the_sum, pre_dispatch=True)(own(rank)))
    ops = [[str(it.target) for it in graph.graph.nodes] for graph in graphs]
    assert "c10d.allreduce_.default" in ops[0]
    return ops


def a_call_of_the_operator(make_group, rank):
    """As a traced graph makes it."""
    group, data = make_group(), own(rank)
    with Log():
        dist.broadcast(own(rank), 0, group)
    torch.ops.c10d.broadcast_([data], group.boxed(), 1, 0)[1].wait()
    return data.tolist()


def autograd(make_group, rank):
    group, leaf = make_group(), own(rank).requires_grad_()
    dist.all_reduce(total := leaf * 2, group=group)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        total.sum().backward()
    assert any("autograd kernel was not registered" in str(it.message) for it in caught)
    return total.tolist(), leaf.grad.tolist()


def tensors_without_data_on_one_rank(make_group, rank):
    group = make_group()
    if rank == 0:
        dist.all_reduce(torch.ones(2, device="meta"), group=group)
        with FakeTensorMode():
            dist.all_reduce(torch.ones(2), group=group)
            dist.broadcast(torch.ones(2), 0, group, async_op=True).wait()
    dist.all_reduce(data := own(rank), group=group)
    return data.tolist()


def a_transform(make_group, rank):
    group = make_group()

    def loss(data):
        dist.all_reduce(scale := data.detach().clone(), group=group)
        return (data * scale).sum()

    return torch.func.grad(loss)(own(rank)).tolist()


def a_subclass(make_group, rank):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op.name())
            return op([data], *args[1:], **(kwargs or {}))

    data = own(rank)
    dist.all_reduce(torch.Tensor._make_wrapper_subclass(Logged, (2,)), group=make_group())
    return seen, data.tolist()


def sequence_numbers(make_group, rank):
    group, numbers = make_group(), []
    for call in (
        lambda: dist.all_reduce(own(rank), group=group),
        lambda: dist.broadcast(own(rank), 0, group, async_op=True).wait(),
        lambda: dist.all_reduce(own(rank).to_sparse(), group=group),
        lambda: dist.all_reduce(own(rank).requires_grad_(), group=group),
        lambda: dist.barrier(group),
    ):
        call()
        numbers.append(group._get_sequence_number_for_group())
    assert numbers == [1, 2, 3, 4, 5]
    return numbers


def the_built_in_compression_hook(make_group, rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=make_group())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(own(rank) / 3).sum().backward()
    return model.module.weight.grad.tolist()


def hooks(make_group, rank):
    group, before, after = make_group(), [], []
    group.register_pre_hook(1, lambda call: before.append(call.name))
    values = every_call(group, rank)
    group.register_post_hook(1, lambda call: after.append(call.name))
    group.unregister_pre_hook(1)
    dist.all_reduce(own(rank), group=group)
    assert (len(before), len(after)) == (14, 1)
    return before, after, values


def the_nan_check(make_group, rank):
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group = make_group()
    with pytest.raises(RuntimeError, match="NaN") as caught:
        dist.all_reduce(torch.tensor([torch.nan]), group=group)
    dist.all_reduce(data := own(rank), group=group)
    return type(caught.value), data.tolist()


def the_flight_recorder(make_group, rank):
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="2000"):
        group = make_group()
    dist.all_reduce(own(rank), group=group)
    dist.broadcast(torch.ones(3), 0, group, async_op=True).wait()
    entries = pickle.loads(c10d._dump_fr_trace(backend=dist.get_backend(group)))["entries"]
    entries = [it for it in entries if it["process_group"][0] == group.group_name]
    assert len(entries) == 2
    return [
        (it["profiling_name"].split(":")[1], it["input_sizes"], it["collective_seq_id"])
        for it in entries
    ]


WATCHERS = [
    a_mode,
    a_mode_on_one_thread,
    the_profiler,
    comm_debug_mode,
    the_registry_of_work,
    tracing,
    a_call_of_the_operator,
    autograd,
    tensors_without_data_on_one_rank,
    a_transform,
    a_subclass,
    sequence_numbers,
    the_built_in_compression_hook,
    *([hooks, the_nan_check, the_flight_recorder] if HAS_HOOKS else []),
]


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_watcher_finds_the_same_as_on_gloo(watcher):
    @on_ranks(2)
    def compare(rank):
        def under(backend):
            return watcher(lambda: dist.new_group(backend=backend, timeout=CALL_TIMEOUT), rank)

        on_gloo = under("gloo")
        assert under("allfold") == on_gloo
        assert under("gloo") == on_gloo, "allfold has changed what Gloo does"

    compare()


def operators_of(call):
    """Which reach the dispatcher, by the recorder that torch attaches, which changes no route."""

    def count():
        return len(pickle.loads(c10d._dump_fr_trace(backend="allfold")).get("entries", []))

    before = count()
    call()
    return count() - before


@needs_python_backends
@on_ranks(2)
def test_only_what_needs_the_dispatcher_takes_it(rank):
    def operators(group):
        return operators_of(lambda: every_call(group, rank))

    plain = new_group()
    assert operators(plain) == 0
    plain.register_pre_hook(1, lambda _: None)
    assert operators(plain) == 14
    plain.unregister_pre_hook(1)
    assert operators(plain) == 0
    with torch.inference_mode():
        assert operators(plain) == 0
    with torch.no_grad():
        assert operators_of(lambda: dist.all_reduce(torch.nn.Parameter(own(rank)))) == 0
    with mock.patch.dict(os.environ, ALLFOLD_TORCH_DISPATCHER="1"):
        assert operators(new_group()) == 14
    with mock.patch.object(torch, "__version__", "2.99.0"):
        assert operators(new_group()) == 14
    os.environ["ALLFOLD_TORCH_DISPATCHER"] = "yes"
    with pytest.raises(allfold.InvalidError, match="ALLFOLD_TORCH_DISPATCHER"):
        new_group()


@on_ranks(2)
def test_ranks_on_different_routes_pair_with_calls_open(rank):
    expected = every_call(dist.group.WORLD, rank)
    with mock.patch.dict(os.environ, ALLFOLD_TORCH_DISPATCHER=str(rank)):
        group = new_group()
    data, works = [own(rank) * step for step in range(6)], []
    for step, tensor in enumerate(data):
        with Log() if step % 2 else torch.no_grad():
            works.append(dist.all_reduce(tensor, group=group, async_op=True))
            works.append(dist.all_reduce(tensor, group=group, async_op=True))
    sparse = own(rank).to_sparse()
    works.append(dist.all_reduce(sparse, group=group, async_op=True))
    assert every_call(group, rank) == expected
    for work in works:
        assert work.get_future().wait() and work.is_completed() and work.is_success()
    assert [tensor[0] for tensor in data] == [6 * step for step in range(6)]
    assert sparse.to_dense().tolist() == [3, 3]
    dist.all_reduce(data := torch.ones(1), dist._make_nccl_premul_sum(10.0**rank), group)
    assert data == 11


@on_ranks(2)
def test_a_verdict_comes_through_the_dispatcher_as_it_is(rank):
    with Log():
        with pytest.raises(allfold.MismatchError):
            dist.all_reduce(torch.ones(1 + rank), group=new_group())
        work = dist.all_reduce(torch.ones(1 + rank), group=new_group(), async_op=True)
    with pytest.raises(allfold.MismatchError):
        work.wait()
    assert work.is_completed() and not work.is_success()


@needs_python_backends
@on_ranks(2)
def test_a_call_that_a_watcher_refuses_keeps_its_number(rank):
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group = new_group()
    if rank == 0:
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]), group=group)
    with pytest.raises(allfold.MismatchError, match="refused before it began"):
        dist.all_reduce(torch.ones(1), group=group)


@on_ranks(2)
def test_the_dispatcher_loses_no_result_in_a_negative_view(rank):
    groups = [dist.group.WORLD]
    if torch.__version__ >= "2.16":
        groups.append(dist.new_group(backend="cpu:allfold,cuda:gloo"))
    for group in groups:
        data = (own(rank) * 1j).conj().imag
        with Log() as log:
            dist.all_reduce(data, group=group)
            dist.all_reduce(data, group=group, async_op=True).wait()
        assert data.tolist() == [-6, -6] and len(log.ops) == 2


@on_ranks(2, backend="gloo")
def test_gloo_still_reads_a_negative_view_by_its_values(rank):
    dist.new_group(backend="allfold")
    data = (own(rank) * 1j).conj().imag if rank else own(rank)
    dist.all_gather_into_tensor(whole := torch.zeros(4), data)
    assert whole.tolist() == [1, 1, -2, -2]


@on_ranks(2)
def test_buckets_in_group_memory_are_watched_too(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    allfold.torch.use_group_memory(model)
    loss = model(own(rank)).sum()
    with Log() if rank == 0 else torch.enable_grad() as log:
        loss.backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]
    assert rank == 1 or log.ops == ["c10d::allreduce_"]
