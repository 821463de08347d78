"""Times a step of DDP on a backend, and on allfold's wrapper of it. Run it under torchrun."""

import json
import os
import sys
import time
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

ROUNDS, STEPS, WIDTH, LAYERS = 7, 10, 1024, 8


def main() -> None:
    inner = sys.argv[1]
    device = torch.device("cpu")
    if inner == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("allfold")
    batch = torch.randn(256 if inner == "nccl" else 1, WIDTH, device=device)
    models = {}
    for backend in inner, f"allfold_{inner}":
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(device)
        group = dist.new_group(backend=backend)
        models[backend] = DistributedDataParallel(model, process_group=group, bucket_cap_mb=4)

    def step_us(model: nn.Module) -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            model(batch).sum().backward()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / STEPS * 1e6

    # The backends take turns, and the first round warms them up.
    rounds = [[step_us(model) for model in models.values()] for _ in range(1 + ROUNDS)][1:]
    plain, wrapped = map(median, zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        print(
            json.dumps({"ranks": dist.get_world_size(), "plain_us": plain, "wrapped_us": wrapped})
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
