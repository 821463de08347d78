"""Each example in examples/frameworks ends with the same weights on allfold as on Gloo.

There are two ranks, so a sum has one order and an average is exact. The bits must be equal.
"""

import json
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from training.commands import run_python

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
EXAMPLES = ROOT / "examples/frameworks"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
SAMPLES = 64
STEPS = 8
VARIABLES = {
    "ALLFOLD_TRACE": "1",  # Each rank writes its flight record when it leaves.
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # DeepSpeed compiles an operator with this environment's ninja.
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each rank would compile the frameworks' sources again.
    "TORCH_EXTENSIONS_DIR": str(ROOT / "target/frameworks/extensions"),
    "TORCHINDUCTOR_CACHE_DIR": str(ROOT / "target/frameworks/inductor"),
    "TRITON_CACHE_DIR": str(ROOT / "target/frameworks/triton"),
}


@dataclass
class Rank:
    weights: dict
    initial_weights: dict
    samples_read: list
    calls_on_gloo: list
    calls_on_allfold: Counter


@dataclass
class Run:
    backend: str
    loss: float
    ranks: list


def calls_on_allfold(records, rank):
    """Counts a rank's finished calls by name. It may have written a record for each group."""
    calls = {
        (group["id"], call["name"], call["number"])
        for record in (json.loads(file.read_text()) for file in records.glob("*.json"))
        if record["member"]["job_rank"] == rank
        for group in record["groups"]
        for call in group["collectives"] + group["transfers"]
        if call["state"] == "done"
    }
    return Counter(name for _, name, _ in calls)


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    def run(backend, example, *arguments, replace_gloo=False):
        folder = tmp_path_factory.mktemp(backend)
        monkeypatch.chdir(folder)
        for name, value in VARIABLES.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("ALLFOLD_RECORDS", str(folder / "records"))
        monkeypatch.setenv("ALLFOLD_REPLACE_GLOO", str(int(replace_gloo)))

        command = [EXAMPLES / example, *arguments, "--backend", backend, "--save", folder]
        process = run_python(*TORCHRUN, HERE / "observe.py", folder, *command)
        assert process.returncode == 0, process.stderr
        [(served_by, loss)] = re.findall(r"trained on (\w+), final loss (\S+)", process.stdout)
        ranks = [
            Rank(
                weights=torch.load(folder / f"rank{rank}.pt"),
                calls_on_allfold=calls_on_allfold(folder / "records", rank),
                **torch.load(folder / f"observed{rank}.pt"),
            )
            for rank in range(2)
        ]
        return Run(served_by, float(loss), ranks)

    return run


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_served_by_allfold(run, calls_of_each_step):
    assert run.backend == "allfold"
    for rank in run.ranks:
        assert rank.calls_on_gloo == []
        for name in calls_of_each_step:
            assert rank.calls_on_allfold[name] >= STEPS, rank.calls_on_allfold


def assert_served_by_gloo(run):
    assert run.backend == "gloo"
    for rank in run.ranks:
        assert sum(rank.calls_on_gloo) >= STEPS
        assert not rank.calls_on_allfold


def assert_same_training(run, reference):
    assert run.loss == reference.loss
    for rank, expected in zip(run.ranks, reference.ranks, strict=True):
        assert_same_bits(rank.weights, expected.weights)
        for name, weight in rank.weights.items():
            assert not torch.equal(weight, rank.initial_weights[name]), f"{name} was not trained"


def assert_data_parallel(run):
    """Each rank trained on its own half of the data, and both ended with the whole model."""
    first, second = run.ranks
    half = SAMPLES // 2
    assert sorted(first.samples_read[:half] + second.samples_read[:half]) == list(range(SAMPLES))
    assert first.weights.keys() == first.initial_weights.keys()
    assert_same_bits(first.weights, second.weights)


@pytest.mark.parametrize(
    ("command", "calls_of_each_step"),
    [
        pytest.param(["with_trainer.py"], ["all_reduce"], id="trainer"),
        pytest.param(["with_accelerate.py"], ["all_reduce"], id="accelerate"),
        pytest.param(["with_lightning.py"], ["all_reduce"], id="lightning"),
        pytest.param(["with_deepspeed.py", "--stage", 1], ["all_reduce", "all_gather"], id="zero1"),
        pytest.param(["with_deepspeed.py", "--stage", 2], ["all_reduce", "all_gather"], id="zero2"),
        pytest.param(
            ["with_deepspeed.py", "--stage", 3], ["reduce_scatter", "all_gather"], id="zero3"
        ),
        pytest.param(["with_compile.py"], ["all_reduce"], id="compile"),
    ],
)
def test_data_parallel_training(run, command, calls_of_each_step):
    on_gloo = run("gloo", *command)
    assert_served_by_gloo(on_gloo)
    for on_allfold in [run("allfold", *command), run("gloo", *command, replace_gloo=True)]:
        assert_served_by_allfold(on_allfold, calls_of_each_step)
        assert_same_training(on_allfold, on_gloo)
        assert_data_parallel(on_allfold)


def test_pipeline_parallelism(run):
    on_gloo, on_allfold = run("gloo", "with_pipelining.py"), run("allfold", "with_pipelining.py")
    assert_served_by_gloo(on_gloo)
    assert_served_by_allfold(on_allfold, ["send", "recv"])
    assert_same_training(on_allfold, on_gloo)
    first, second = on_allfold.ranks
    assert [*first.weights, *second.weights] == list(first.initial_weights)


def test_checkpoints(run, tmp_path):
    on_gloo = run("gloo", "with_checkpoints.py", tmp_path / "gloo")
    on_allfold = run("allfold", "with_checkpoints.py", tmp_path / "allfold")
    resumed = run("allfold", "with_checkpoints.py", tmp_path / "allfold", "--resume")
    resumed_from_gloo = run("allfold", "with_checkpoints.py", tmp_path / "gloo", "--resume")
    assert_served_by_gloo(on_gloo)
    for other in [on_allfold, resumed, resumed_from_gloo]:
        assert_served_by_allfold(other, ["reduce_scatter", "all_gather"])
        assert_same_training(other, on_gloo)
        assert_data_parallel(other)
