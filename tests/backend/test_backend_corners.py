"""The less used methods of groups, backends and handles, compared with Gloo's where it has them."""

import gc
import pickle
import subprocess
import sys
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import needs_python_backends, new_group, on_ranks

import allfold.torch
from forked import Flag, press_ctrl_c_once_blocked_in
from time_limits import CALL_TIMEOUT, CALL_TIMEOUT_S, JOB_TIMEOUT_S

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

CPU = torch.device("cpu")


def start(group, tensor=None):
    return dist.all_reduce(torch.ones(2) if tensor is None else tensor, group=group, async_op=True)


def what_a_handle_says(group, rank):
    works = [start(group), dist.broadcast(torch.ones(2), 0, group, async_op=True)]
    works.append(dist.barrier(group, async_op=True))
    for work in works:
        work.wait()
    return [
        (it.get_future_result().wait(), it._get_sequence_number(), it._get_op_type(), it.timeout)
        for it in works
    ]


def tied_weights(group, rank):
    small, large, other = (torch.full((n,), rank + 1.0) for n in (2, 20_000, 3))
    dist.all_reduce_coalesced([small, large, other, small, large.view(-1)], group=group)
    with dist._coalescing_manager(group, async_ops=True) as manager:
        for tensor in small, large, small, large:
            dist.all_reduce(tensor, group=group)
    manager.wait()
    return small.tolist(), large.unique().tolist(), other.tolist()


def a_sharded_tensor(group, rank):
    spec = ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(2)])
    shards = sharded_tensor.full(spec, (4, 2), rank + 1.0, process_group=group)
    whole = torch.zeros(4, 2) if rank == 0 else None
    shards.gather(0, whole)
    return None if whole is None else whole.tolist()


def methods_of_the_backend(group, rank):
    backend, sparse = group._get_backend(CPU), torch.eye(2).to_sparse()
    group._enable_collectives_timing()
    backend.allreduce_sparse([sparse]).wait()
    return sparse.to_dense().tolist(), backend.monitored_barrier(CALL_TIMEOUT), backend.get_error()


def keywords(group, rank):
    data = torch.full((2,), rank + 1.0)
    if rank == 0:
        group.send(tag=3, dstRank=1, tensors=[data]).wait()
    else:
        group.recv([data], tag=3, srcRank=0).wait()
    return data.tolist()


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(what_a_handle_says, marks=needs_python_backends),
        pytest.param(methods_of_the_backend, marks=needs_python_backends),
        tied_weights,
        a_sharded_tensor,
        keywords,
    ],
)
def test_it_is_as_on_gloo(program):
    @on_ranks(2)
    def compare(rank):
        ours, gloo = (
            dist.new_group(backend=it, timeout=CALL_TIMEOUT) for it in ("allfold", "gloo")
        )
        assert program(ours, rank) == program(gloo, rank)

    compare()


gave_up = Flag()


@on_ranks(2)
def test_the_future_of_the_outcome_tells_a_time_out_from_another_fault(rank):
    late, mismatched = new_group(), new_group()
    work = start(mismatched, torch.ones(rank + 1))
    assert work.get_future_result().wait() == int(c10d.WorkResult.COMM_ERROR)
    assert isinstance(work.exception(), allfold.MismatchError)
    if rank == 1:
        return gave_up.wait()
    late.set_timeout(timedelta(seconds=0.1))
    assert start(late).get_future_result().wait() == int(c10d.WorkResult.TIMEOUT)
    gave_up.set()


@needs_python_backends
def test_torchs_flight_recorder_sees_calls_end(monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "100")

    @on_ranks(2)
    def run(rank):
        def states():
            entries = pickle.loads(c10d._dump_fr_trace(backend="allfold"))["entries"]
            return [entry["state"] for entry in entries]

        dist.all_reduce(torch.ones(1))
        start(None).wait()
        start(None)
        deadline = time.monotonic() + CALL_TIMEOUT_S
        while states() != ["completed"] * 3:
            assert time.monotonic() < deadline, states()
            time.sleep(0.01)

    run()


@pytest.mark.parametrize(
    "backend", ["allfold", pytest.param("cpu:allfold,cuda:gloo", marks=needs_python_backends)]
)
def test_a_coalescing_manager_may_name_a_device(backend):
    @on_ranks(2, backend)
    def run(rank):
        for is_async in False, True:
            first, second, received = torch.ones(2), torch.ones(3), torch.zeros(1)
            with dist._coalescing_manager(device=CPU, async_ops=is_async) as manager:
                dist.all_reduce(first)
                dist.all_reduce(second)
                dist.irecv(received, 1 - rank)
                time.sleep(0.05 * rank)
                dist.isend(torch.tensor([rank + 1.0]), 1 - rank)
            manager.wait()
            assert (first[0], second[0], received) == (2, 2, 2 - rank)

    run()


@needs_python_backends
@on_ranks(2)
def test_a_group_is_bound_to_the_device_that_it_was_given(rank):
    assert new_group().bound_device_id is None
    group = dist.new_group(device_id=torch.device("cpu", 0))
    assert group.bound_device_id == torch.device("cpu", 0)
    dist.barrier(group)


@on_ranks(2)
def test_a_handle_lets_go_of_its_inputs_at_the_wait(rank):
    for make in (
        lambda own: dist.all_gather_into_tensor(torch.zeros(4), own, async_op=True),
        lambda own: dist.all_gather([torch.zeros(2), torch.zeros(2)], own, async_op=True),
        lambda own: dist.reduce_scatter(torch.zeros(2), [own, own.clone()], async_op=True),
        lambda own: dist.all_gather_into_tensor(
            torch.zeros(4), torch._neg_view(own), async_op=True
        ),
    ):
        work, reference = make(own := torch.ones(2)), weakref.ref(own)
        del own
        work.wait()
        deadline = time.monotonic() + CALL_TIMEOUT_S
        while reference() is not None:  # A callback thread may still be copying.
            assert time.monotonic() < deadline and work.is_completed()
            time.sleep(0.001)


@on_ranks(2)
def test_a_tensor_may_hold_its_own_handle(rank):
    data = torch.ones(2)
    data.work, reference = start(None, data), weakref.ref(data)
    data.work.wait()
    del data
    dist.barrier()
    gc.collect()
    assert reference() is None


@on_ranks(2)
def test_a_handle_whose_wait_has_raised_is_freed(rank):
    def written():
        work = start(None, data := torch.ones(2))
        data.add_(1)
        return work

    for make in written, lambda: start(new_group(), torch.eye(2 + rank).to_sparse()):
        reference = weakref.ref((work := make()).result()[0])
        for _ in range(2):
            with pytest.raises((allfold.ConflictError, allfold.MismatchError)):
                work.wait()
        del work
        deadline = time.monotonic() + CALL_TIMEOUT_S
        while reference() is not None:
            assert time.monotonic() < deadline
            gc.collect()
            allfold.Stream()  # A call into the native module frees what its threads have dropped.


def hook_with_callbacks(model):
    model.register_comm_hook(None, default_hooks.allreduce_hook)


@pytest.mark.parametrize("prepare", [id, hook_with_callbacks, allfold.torch.use_group_memory])
def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_peer(prepare):
    was_interrupted = Flag()

    @on_ranks(2)
    def run(rank):
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        prepare(model := DistributedDataParallel(layers, bucket_cap_mb=1e-6))
        for _ in range(2):
            model(torch.ones(2)).sum().backward()
        loss = model(torch.ones(2)).sum()
        if rank == 1:
            was_interrupted.wait()
            loss.backward()
            return
        press_ctrl_c_once_blocked_in("backward")
        with pytest.raises(KeyboardInterrupt):
            loss.backward()
        was_interrupted.set()

    run()


@on_ranks(2)
def test_a_hook_is_ordered_whatever_it_calls_its_parameter(rank):
    def again(done):
        time.sleep(0.003 * rank)
        return start(None, done.value()[0].repeat(2)).get_future().wait()[0].chunk(2)[0]

    def hook(*args):
        time.sleep(0.003 * (1 - rank))
        return start(None, args[1].buffer().fill_(1)).get_future().then(again)

    layers = torch.nn.Sequential(*(torch.nn.Linear(n, n + 1, bias=False) for n in range(2, 8)))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    dist._register_comm_hook(model.reducer, None, hook)
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        assert all((parameter.grad == 4).all() for parameter in model.parameters())


@on_ranks(2)
def test_a_deferred_call_keeps_the_lists_that_it_was_given(rank):
    side, rooms = new_group(), [torch.zeros(1), torch.zeros(1)]
    if rank == 1:
        dist.barrier(side)
    start(None, torch.eye(2).to_sparse())
    work = dist.group.WORLD.allgather(given := [list(rooms)], [torch.tensor([rank + 1.0])])
    given[0].clear()
    if rank == 0:
        dist.barrier(side)
    work.wait()
    assert rooms == [1, 2]


OPEN_AT_EXIT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("allfold", init_method="file://" + sys.argv[1], rank=0, world_size=1)
torch.works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
torch.works.append(torch.works)
"""


def test_handles_that_live_until_the_exit_print_nothing(tmp_path):
    command = [sys.executable, "-c", OPEN_AT_EXIT, str(tmp_path / "store")]
    run = subprocess.run(command, capture_output=True, timeout=JOB_TIMEOUT_S, check=False)
    assert (run.returncode, run.stderr) == (0, b"")


@on_ranks(2)
def test_thousands_of_open_calls_on_the_same_tensors_keep_their_order(rank):
    count, side = 5_000, new_group()
    total, message = torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    steps, copies = torch.arange(count).split(1), torch.zeros(count, 2, dtype=torch.int64)
    if rank == 1:
        dist.barrier(side)
    works = []
    for step, row in zip(steps, copies, strict=True):
        works.append(dist.isend(step, 0) if rank else dist.irecv(message, 1))
        works.append(dist.all_gather([row[1:], row[:1]], step if rank else message, async_op=True))
        works.append(dist.all_reduce(total, async_op=True))
    if rank == 0:
        dist.barrier(side)
    for work in reversed(works):
        work.wait()
    assert copies.equal(torch.arange(count).expand(2, -1).t())
