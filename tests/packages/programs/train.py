"""A rank of torchrun that trains with DDP, and compares its weights with one process's."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(model: torch.nn.Module, inputs: torch.Tensor) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


dist.init_process_group("allfold")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
batch = torch.randn(64, 8)
shared = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
alone = copy.deepcopy(shared)

first, *_, last = train(DistributedDataParallel(shared), batch.chunk(size)[rank])
train(alone, batch)
torch.testing.assert_close(shared.state_dict(), alone.state_dict(), rtol=1e-4, atol=1e-4)
assert last < first / 10
print(f"rank {rank} of {size} trained on {dist.get_backend()}: loss {first:.2f} -> {last:.2f}")
dist.destroy_process_group()
