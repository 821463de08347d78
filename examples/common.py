"""What all the examples share: their options, loading the model, and printing."""

import argparse
import os
import sys

import torch.distributed as dist
import transformers
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel, PreTrainedTokenizerBase


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", default="allfold", help="default: %(default)s")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a GPT-2 on huggingface.co or in a folder (default: %(default)s)",
    )
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def require_launcher() -> None:
    if "RANK" not in os.environ:
        sys.exit(f"start this with a launcher: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")


def load(name: str) -> tuple[GPT2LMHeadModel, PreTrainedTokenizerBase]:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call, unused-ignore]
    try:
        if (kind := AutoConfig.from_pretrained(name).model_type) != "gpt2":
            sys.exit(f"{name} is a {kind} model, and the examples need a GPT-2")
        return GPT2LMHeadModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {name}: {error}")


def say(text: str) -> None:
    """Prints on rank 0 only."""
    if dist.get_rank() == 0:
        print(text, flush=True)
