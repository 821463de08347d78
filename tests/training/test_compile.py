"""Programs under `torch.compile` match one process."""

import pytest
import torch
import torch.distributed as dist
from torch._inductor import config as inductor_config
from torch.nn.parallel import DistributedDataParallel

from .models import (
    assert_all_match,
    make_model,
    own_batch,
    sharded,
    tensor_parallel,
    train,
    trained_alone,
    weights,
    whole_batch,
    world_mesh,
)


def collectives_in_one_graph(own):
    total = own * 2
    dist.all_reduce(total)
    gathered = own.new_empty(2 * len(own))
    dist.all_gather_into_tensor(gathered, own + total)
    part = torch.empty_like(own)
    dist.reduce_scatter_tensor(part, gathered * gathered)
    return total, gathered, part + 1


def values(rank, call):
    return torch.arange(6.0) * (rank + 1) + call


def call_compiled(compiler):
    # For so little arithmetic, probing for SIMD and precompiling headers are most of the work.
    inductor_config.cpp.vec_isa_ok = inductor_config.cpp_cache_precompile_headers = False
    compiled = torch.compile(collectives_in_one_graph, backend=compiler, fullgraph=True)
    return [compiled(values(dist.get_rank(), call)) for call in range(3)]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_traced_collectives(ranks, compiler):
    def expected(rank, call):
        total = 2 * (values(0, call) + values(1, call))
        gathered = torch.cat([values(0, call) + total, values(1, call) + total])
        return total, gathered, 2 * gathered.chunk(2)[rank] ** 2 + 1

    results = ranks.run(2, call_compiled, compiler)
    torch.testing.assert_close(results, [[expected(r, c) for c in range(3)] for r in range(2)])


def train_compiled_ddp():
    model = DistributedDataParallel(make_model())
    train(torch.compile(model, backend="aot_eager"), own_batch)
    return weights(model)


def train_compiled_fsdp():
    model = make_model()
    for block in model:
        block.compile(backend="aot_eager")
    train(sharded(model), own_batch)
    return weights(model)


def train_compiled_tensor_parallel():
    model = tensor_parallel(make_model(), world_mesh())
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    train(model, whole_batch)
    return weights(model)


@pytest.mark.parametrize(
    "training", [train_compiled_ddp, train_compiled_fsdp, train_compiled_tensor_parallel]
)
def test_training(ranks, training):
    assert_all_match(ranks.run(2, training), trained_alone())
