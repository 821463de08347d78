"""Runs two-rank jobs, one after another, whose ranks just end with async work in flight.

Usage: python abrupt_exits.py BACKEND JOBS FOLDER

The ranks are forked, which saves importing torch for each. They then run off the end of this
script, so each goes through the interpreter's whole exit: atexit, finalisation and C++ destructors.
Each rank's exit code is printed, and the first job that ends badly is the last.
"""

import gc
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# A job takes half a second. An exit that waits in vain for a call takes 30.
JOB_LIMIT_S = 25


def start(length=1_000_000):
    return dist.all_reduce(torch.ones(length), async_op=True)


def dropped_handles(rank):
    for _ in range(4):
        start()


def kept_handles(rank):
    return [start() for _ in range(4)]


def many_futures(rank):
    return [start(10).get_future() for _ in range(200)]


def callbacks(rank):
    return [start(50_000).get_future().then(lambda done: done.value()[0] + 1) for _ in range(40)]


def callbacks_that_call(rank):
    return start().get_future().then(lambda _: start().wait())


def a_late_peer(rank):
    time.sleep(0.02 * rank)
    return start().get_future()


def a_peer_that_never_calls(rank):
    return start().get_future() if rank == 0 else None


def unmatched_transfers(rank):
    transfer = dist.isend if rank == 0 else dist.irecv
    return transfer(torch.ones(1_000_000), 1 - rank, tag=rank)


def several_groups(rank):
    groups = [dist.new_group() for _ in range(3)]
    return [dist.all_reduce(torch.ones(100_000), group=g, async_op=True) for g in groups]


ENDINGS = [
    dropped_handles,
    kept_handles,
    many_futures,
    callbacks,
    callbacks_that_call,
    a_late_peer,
    a_peer_that_never_calls,
    unmatched_transfers,
    several_groups,
]


def main(backend, jobs, folder):
    """In a rank, returns what is to stay alive until the interpreter exits."""
    torch.set_num_threads(1)
    # Otherwise each exit spends most of its time on the objects that importing torch made.
    gc.freeze()
    for job in range(int(jobs)):
        ending = ENDINGS[job % len(ENDINGS)]
        pids = []
        for rank in range(2):
            pids.append(os.fork())
            if pids[-1] == 0:
                signal.alarm(JOB_LIMIT_S)
                store = (Path(folder) / f"store-{job}").as_uri()
                dist.init_process_group(backend, store, timedelta(minutes=10), 2, rank)
                return ending(rank)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        print(ending.__name__, *codes, flush=True)
        if any(codes):
            break
    return None


if __name__ == "__main__":
    in_flight = main(*sys.argv[1:])
