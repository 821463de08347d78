"""Runs many tests in one set of ranks that share cuda:0, and reports each by itself.

Starting CUDA takes seconds. So a module's first test starts all of the module's jobs side by side,
and each job runs its tests one after another, each in a new default group. Ranks are forked from
pytest's process, which must not touch CUDA. `TEST_DEVICE=cpu` runs the same tests without a GPU.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import threading
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cuda:0"))
IS_CUDA = DEVICE.type == "cuda"
DEVICE_MODULE = torch.get_device_module(DEVICE)

CALL_TIMEOUT = timedelta(seconds=15)
TEST_SECONDS = 30 if IS_CUDA else 150
ALL_SECONDS = float(os.environ.get("TEST_ALL_SECONDS", 5 * TEST_SECONDS))
"""The modules share this time, so that calls which hang in one leave the others their turn."""

_CYCLES_PER_SECOND = 2e9
_FORK = multiprocessing.get_context("fork")
_FRAMES_OF_PYTEST = re.compile(
    r'  File "\S*/(_pytest|pluggy|multiprocessing)/\S*", line \d+ in .*\n'
)
_started = {}


class Job:
    """A number of ranks, their backend, and their settings."""

    def __init__(self, size, name="", backend="allfold", **environment):
        self.size, self.backend, self.environment = size, backend, environment
        self.id = "-".join(filter(None, [f"{size}", name]))


def on(*jobs, dying=None, needs_cuda=False, **options):
    """Turns a function of a rank and the number of ranks into a test for each job.

    `options` go to `init_process_group`. Rank `dying` need not reach the end.
    """

    def decorate(body):
        @pytest.mark.parametrize("job", jobs, ids=lambda job: job.id)
        def test(request, tmp_path_factory, job):
            if IS_CUDA and not _has_gpu():
                pytest.skip("needs a CUDA GPU")
            if needs_cuda and not IS_CUDA:
                pytest.skip("means nothing on the CPU")
            _start_jobs_of_module(request, tmp_path_factory)
            _started[job].report(test)

        test.body, test.dying, test.is_run = body, dying, IS_CUDA or not needs_cuda
        test.options = options
        return test

    return decorate


def keep_stream_busy(seconds):
    """What is queued next on the current stream starts only after about this time."""
    if IS_CUDA:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


def assert_busy(stream):
    assert not (IS_CUDA and stream.query()), "something waited for the stream"


@functools.cache
def _has_gpu():
    probe = _FORK.Process(target=lambda: sys.exit(not torch.cuda.is_available()))
    probe.start()
    probe.join()
    return probe.exitcode == 0


@functools.cache
def _end_of_all():
    return time.monotonic() + ALL_SECONDS


def _start_jobs_of_module(request, folders):
    ours = [item for item in request.session.items if hasattr(item.function, "is_run")]
    modules_left = len({item.path for item in ours[ours.index(request.node) :]})
    deadline = time.monotonic() + (_end_of_all() - time.monotonic()) / modules_left
    tests_by_job = {}
    for item in ours:
        if item.path == request.path and item.function.is_run:
            tests_by_job.setdefault(item.callspec.params["job"], []).append(item.function)
    for job, tests in tests_by_job.items():
        if job not in _started:
            _started[job] = _Run(job, tests, folders.mktemp("job"), deadline)


class _Run:
    def __init__(self, job, tests, folder, deadline):
        self._job, self._tests, self._folder, self._deadline = job, tests, folder, deadline
        self._leader = _FORK.Process(target=self._lead)
        self._leader.start()

    def report(self, test):
        self._leader.join()
        ranks = range(self._job.size)
        logs = [self._file(test, f"log-{rank}") for rank in ranks]
        if not logs[0].exists():
            pytest.fail("not run: the job's time was up", pytrace=False)
        if not all(self._file(test, f"passed-{r}").exists() for r in ranks if r != test.dying):
            texts = [f"--- {log.name}\n{log.read_text()}" for log in logs if log.exists()]
            pytest.fail(_FRAMES_OF_PYTEST.sub("", "\n".join(texts)), pytrace=False)

    def _file(self, test, kind):
        return self._folder / f"{test.body.__name__}.{kind}"

    def _lead(self):
        """Starts new ranks for the remaining tests, whenever one has ended its process."""
        tests = self._tests
        while tests and time.monotonic() < self._deadline:
            barrier = _FORK.Barrier(self._job.size)
            ranks = [
                _FORK.Process(target=self._be_rank, args=(rank, tests, barrier))
                for rank in range(self._job.size)
            ]
            for process in ranks:
                process.start()
            multiprocessing.connection.wait([process.sentinel for process in ranks])
            barrier.abort()
            for process in ranks:
                process.join(TEST_SECONDS)
                process.kill()
            tests = [test for test in tests[1:] if not self._file(test, "log-0").exists()]

    def _be_rank(self, rank, tests, barrier):
        os.environ.update(self._job.environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        os.environ["LOCAL_RANK"] = "0"
        torch.set_num_threads(1)
        for test in tests:
            with open(self._file(test, f"log-{rank}"), "w", buffering=1) as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                faulthandler.enable(2)
                seconds = min(TEST_SECONDS, max(5, self._deadline - time.monotonic()))
                faulthandler.dump_traceback_later(seconds, exit=True, file=2)
                with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                    self._run_one(rank, test)
                    # If this fails, so would every later test in this process.
                    DEVICE_MODULE.synchronize()
            try:
                barrier.wait()
            except threading.BrokenBarrierError:
                return
            if time.monotonic() > self._deadline:
                return

    def _run_one(self, rank, test):
        try:
            dist.init_process_group(
                init_method=self._file(test, "store").as_uri(),
                rank=rank,
                world_size=self._job.size,
                timeout=CALL_TIMEOUT,
                **{"backend": self._job.backend, **test.options},
            )
            test.body(rank, self._job.size)
            dist.destroy_process_group()
            self._file(test, f"passed-{rank}").touch()
        except BaseException:
            traceback.print_exc()
            if dist.is_initialized():
                dist.distributed_c10d._abort_process_group()
