"""The examples, on a tiny GPT-2 that is made here, so that nothing is downloaded."""

import contextlib
import io
import os
import re
import runpy
import string
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .commands import run_python

transformers = pytest.importorskip("transformers")

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PROMPT = "the quick brown fox"
# GPT-2's tokenizer writes a space as "Ġ".
TOKENS = [*string.ascii_lowercase, "Ġ", "<|endoftext|>"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    sizes = {"vocab_size": len(TOKENS), "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 4}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    # With the usual small weights and zero biases, the model would only repeat its last token.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.5 if parameter.ndim == 2 else 0.1)
    model.save_pretrained(folder / "model")
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "model")
    transformers.BertConfig().save_pretrained(folder / "bert")

    (folder / "text").write_text("the quick brown fox jumps over the lazy dog " * 20)
    (folder / "short").write_text("fox")
    (folder / "binary").write_bytes(b"\xff\xfe")
    return folder


def be_example(spec, port, folder, command):
    """Runs an example as torchrun would, and returns what it printed and why it exited."""
    os.chdir(folder)
    os.environ.update(RANK=str(spec.rank), WORLD_SIZE=str(spec.size), MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True")
    script, *arguments = command
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [script, "--backend", spec.backend, "--model", "model", *map(str, arguments)]
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        except SystemExit as exit:
            return output.getvalue(), exit.code
    return output.getvalue(), None


@pytest.fixture
def example(ranks, files):
    """Runs a command on forked ranks, which start much faster than torchrun's."""

    def run(size, *command):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        return ranks.run_unjoined(size, be_example, store.port, files, command)[0]

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def load(folder):
    return transformers.GPT2LMHeadModel.from_pretrained(folder)


def scores(folder):
    return load(folder)(torch.arange(len(TOKENS))[None]).logits


@pytest.mark.parametrize("script", ["finetune_ddp.py", "finetune_fsdp.py"])
def test_fine_tuning_matches_one_process(example, files, tmp_path, script):
    options = ["text", "--steps", 5, "--length", 16]
    alone, _ = example(1, "finetune_ddp.py", *options, "--batch", 6, "--save", tmp_path / "alone")
    output, failure = example(3, script, *options, "--batch", 2, "--save", tmp_path / "tuned")

    assert failure is None
    assert len(losses(output)) == 5
    assert losses(output) == pytest.approx(losses(alone), abs=2e-4)
    tuned = scores(tmp_path / "tuned")
    torch.testing.assert_close(tuned, scores(tmp_path / "alone"), rtol=0, atol=1e-3)
    assert not torch.allclose(tuned, scores(files / "model"), rtol=0, atol=1e-2)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_decoding_matches_transformers(example, files, size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "model")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = load(files / "model").generate(**prompt, max_new_tokens=30, do_sample=False)[0]
    assert len(tokens[-30:].unique()) > 3, "so dull a text would hide a wrong split"

    output, failure = example(size, "decode_parallel.py", PROMPT, "--tokens", 30)
    assert failure is None
    assert output.splitlines()[0] == tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("size", "command", "complaint"),
    [
        (1, ["finetune_ddp.py", "missing"], "cannot read missing"),
        (1, ["finetune_ddp.py", "binary"], "not UTF-8"),
        (1, ["finetune_ddp.py", "short"], "has 3 tokens"),
        (1, ["finetune_ddp.py", "text", "--length", 65], "from 2 to 64"),
        (1, ["finetune_fsdp.py", "text", "--steps", 0], "above 0"),
        (1, ["finetune_fsdp.py", "text", "--save", "text"], "needs a folder"),
        (1, ["finetune_fsdp.py", "text", "--model", "bert"], "need a GPT-2"),
        (1, ["decode_parallel.py", PROMPT, "--model", "."], "cannot load the model"),
        (1, ["decode_parallel.py", ""], "prompt is empty"),
        (1, ["decode_parallel.py", PROMPT, "--tokens", 60], "holds 64 tokens"),
        (5, ["decode_parallel.py", PROMPT], "needs an attention head"),
    ],
)
def test_bad_input_is_explained(example, size, command, complaint):
    output, failure = example(size, *command)
    assert failure
    assert complaint in f"{output}{failure}"


def test_under_torchrun(backend, files):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    options = ["--backend", backend, "--model", files / "model", "--steps", 3]
    run = run_python(*torchrun, EXAMPLES / "finetune_ddp.py", files / "text", *options)
    assert run.returncode == 0, run.stderr
    assert len(losses(run.stdout)) == 3
