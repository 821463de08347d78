"""One rank of a program that ends with no wait and no destroy."""

import sys

import torch
import torch.distributed as dist

device, store, rank, size = sys.argv[1:]
dist.init_process_group("allfold", init_method=store, rank=int(rank), world_size=int(size))
data, rooms = torch.ones(1 << 20, device=device), torch.zeros(int(size), 1000, device=device)
dist.all_reduce(data)
if data.is_cuda:
    torch.cuda._sleep(200_000_000)
dist.all_gather(list(rooms), torch.ones(1000, device=device), async_op=True)
future = dist.all_reduce(data, async_op=True).get_future()
future.then(lambda done: print("sum", done.value()[0][-1].item(), flush=True))
