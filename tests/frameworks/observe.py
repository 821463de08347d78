"""Runs an example unchanged as one rank, and saves what the tests cannot see from outside.

torchrun --nproc-per-node 2 observe.py FOLDER EXAMPLE [ARGUMENTS]
"""

import os
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

samples_read = []
calls_on_gloo = []  # One count for each group that Gloo serves.
read_sample = TensorDataset.__getitem__
destroy_process_group = dist.destroy_process_group


def note_and_read_sample(dataset, index):
    samples_read.append(index)
    return read_sample(dataset, index)


def note_and_destroy_groups():
    for group in dist.distributed_c10d._world.pg_map:
        if group.name() == "gloo":
            backend = group._get_backend(torch.device("cpu"))
            assert isinstance(backend, dist.ProcessGroupGloo)
            calls_on_gloo.append(backend._get_sequence_number_for_group())
    destroy_process_group()


def main():
    _, folder, *sys.argv = sys.argv
    sys.path[0] = str(Path(sys.argv[0]).parent)
    TensorDataset.__getitem__ = note_and_read_sample
    dist.destroy_process_group = note_and_destroy_groups

    example = runpy.run_path(sys.argv[0], run_name="__main__")

    make_model = example.get("make_model", example["toy"].make_model)
    observed = {
        "initial_weights": make_model().state_dict(),
        "samples_read": samples_read,
        "calls_on_gloo": calls_on_gloo,
    }
    torch.save(observed, Path(folder) / f"observed{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main()
