"""A rank of torchrun that trains with DDP, and saves its weights.

Usage: python -m hosts.ddp_rank BACKEND FOLDER
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from training.models import make_model, own_batch, train, weights


def main(backend, folder):
    dist.init_process_group(backend)
    # Each rank starts from other weights, so that DDP has to broadcast rank 0's.
    model = DistributedDataParallel(make_model(seed=dist.get_rank()), bucket_cap_mb=0.001)
    train(model, own_batch)
    torch.save(weights(model), f"{folder}/weights-{dist.get_rank()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
