"""What the two fine-tuning examples share: their options, their data and their training loop."""

import argparse
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2LMHeadModel, PreTrainedTokenizerBase

from common import load, make_parser, positive, require_launcher, say


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = make_parser(description)
    parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
    parser.add_argument("--steps", type=positive, default=20, help="default: 20")
    parser.add_argument("--batch", type=positive, default=2, help="samples per rank (default: 2)")
    parser.add_argument("--length", type=positive, default=64, help="in tokens (default: 64)")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    args = parser.parse_args()
    if args.save and args.save.exists() and not args.save.is_dir():
        parser.error(f"--save needs a folder, but {args.save} is a file")
    require_launcher()
    return args


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text")


def prepare(
    args: argparse.Namespace,
) -> tuple[GPT2LMHeadModel, PreTrainedTokenizerBase, torch.Tensor]:
    """Returns the model, its tokenizer, and the text as rows of `--length` tokens."""
    text = read_text(args.text)
    model, tokenizer = load(args.model)
    longest = model.config.n_positions
    if not 2 <= args.length <= longest:
        sys.exit(f"--length must be from 2 to {longest} for {args.model}")
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < args.length:
        sys.exit(f"{args.text} has {len(tokens)} tokens, but a sample needs {args.length}")
    model.loss_type = "ForCausalLM"
    model.train()
    return model, tokenizer, tokens.unfold(0, args.length, args.length)


def train(model: torch.nn.Module, samples: torch.Tensor, args: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # All ranks draw the same samples, and each takes its share. Their dropout differs.
    draws = torch.Generator().manual_seed(0)
    torch.manual_seed(rank)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        batch = samples[torch.randint(len(samples), (ranks, args.batch), generator=draws)[rank]]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        dist.all_reduce(total)
        say(f"step {step}: loss {total / ranks:.4f}, {time.perf_counter() - start:.2f} s")
