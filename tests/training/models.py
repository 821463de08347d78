"""A tiny model and its training, which must end the same however the work is divided."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 10
HIDDEN = 28
BATCH = 12
STEPS = range(4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Block() for _ in range(4)))


def world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model, mesh=None, **options):
    """Applies FSDP2 to each block, and to the whole."""
    mesh = world_mesh() if mesh is None else mesh
    for module in [*model, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    """Splits the hidden units of each block."""
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def make_optimizer(model):
    # Not Adam, which would hide a gradient that is wrong by a constant factor.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def whole_batch(step):
    """The inputs and the targets of one step."""
    return torch.randn(2, BATCH, WIDTH, generator=torch.Generator().manual_seed(step)).unbind()


def share(tensor, group=None):
    """This rank's rows."""
    return tensor.chunk(dist.get_world_size(group))[dist.get_rank(group)]


def own_batch(step):
    return [share(tensor) for tensor in whole_batch(step)]


def loss_of(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def train(model, batches, optimizer=None, steps=STEPS):
    optimizer = optimizer or make_optimizer(model)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, batches(step)).backward()
        optimizer.step()


def weights(model):
    """Every parameter in full. With sharded ones, this is a collective call."""
    full = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [tensor.detach().clone() for tensor in full]


def trained_alone(model=None, batches=whole_batch):
    """The weights that one process ends with."""
    model = make_model() if model is None else model
    train(model, batches)
    return weights(model)


def assert_all_match(results, expected):
    """Every rank has the same bits, and they differ from `expected` by rounding at most."""
    torch.testing.assert_close(results[0], expected)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
