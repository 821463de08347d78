"""Runs a function in one process for each rank.

Importing torch takes seconds, so the ranks are forked from a server that has imported it, and has
done nothing else. The function must be at the top level of its module.
"""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from time_limits import CALL_TIMEOUT, JOB_TIMEOUT_S

GRACE_S = 5
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch._dynamo.backends.debugging",
        "torch._inductor.lowering",
        "torch._inductor.scheduler",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.gpt2.modeling_gpt2",
    ]
)


@dataclass(frozen=True)
class RankSpec:
    """What a process needs to become a rank."""

    backend: str
    rank: int
    size: int
    folder: Path
    """Empty at the start, and the same for all ranks."""

    @property
    def log(self):
        return self.folder / f"log-{self.rank}"

    @property
    def result(self):
        return self.folder / f"result-{self.rank}"

    def join(self, **options):
        """Initialises the default group, through a file unless `options` say otherwise."""
        options = options or {"init_method": (self.folder / "store").as_uri()}
        dist.init_process_group(
            self.backend, rank=self.rank, world_size=self.size, timeout=CALL_TIMEOUT, **options
        )


@dataclass(frozen=True)
class Ranks:
    backend: str

    def run(self, size, function, *args):
        """Returns each rank's `function(*args)`, called with the default group initialised."""
        return self.run_unjoined(size, in_group, function, *args)

    def run_unjoined(self, size, function, *args):
        """Returns each rank's `function(spec, *args)`."""
        with tempfile.TemporaryDirectory() as folder:
            specs = [RankSpec(self.backend, rank, size, Path(folder)) for rank in range(size)]
            processes = [SERVER.Process(target=be_rank, args=(s, function, args)) for s in specs]
            try:
                for process in processes:
                    process.start()
                wait_for_all_or_a_failure(processes)
            finally:
                stop(processes)
            if any(process.exitcode != 0 for process in processes):
                pytest.fail("\n".join(map(describe_end, specs, processes)), pytrace=False)
            return [pickle.loads(spec.result.read_bytes()) for spec in specs]


def in_group(spec, function, *args):
    spec.join()
    result = function(*args)
    dist.destroy_process_group()
    return result


def be_rank(spec, function, args):
    # Otherwise a collection would copy every page of the server's objects.
    gc.freeze()
    log = os.open(spec.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    spec.result.write_bytes(pickle.dumps(function(spec, *args)))


def wait_for_all_or_a_failure(processes):
    deadline = time.monotonic() + JOB_TIMEOUT_S
    while time.monotonic() < deadline:
        running = [process.sentinel for process in processes if process.is_alive()]
        if not running or any(process.exitcode for process in processes):
            return
        multiprocessing.connection.wait(running, deadline - time.monotonic())


def stop(processes):
    """Ends the ranks that still run. SIGTERM makes each log where its threads were."""
    for process in processes:
        if process.is_alive():
            process.terminate()
            process.join(GRACE_S)
            process.kill()
            process.join()


def describe_end(spec, process):
    log = spec.log.read_text() if spec.log.exists() else ""
    return f"--- {spec.backend} rank {spec.rank} ended with {process.exitcode}\n{log}"
