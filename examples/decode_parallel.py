"""Continues a prompt with distilgpt2, each layer split between the ranks (tensor parallelism).

torchrun --nproc-per-node 2 examples/decode_parallel.py "The old lighthouse keeper"

Each rank computes some of the attention heads, some of the hidden units and some of the
vocabulary's scores. A token costs two small all-reduces for each layer and one all-gather, so it
is the backend's latency that counts.
"""

import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from common import load, make_parser, positive, require_launcher, say


def own_part(tensor: Tensor, dim: int) -> Tensor:
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def summed(partial: Tensor) -> Tensor:
    dist.all_reduce(partial)
    return partial


class Layer:
    """This rank's part of a transformer block, with the keys and values of its heads so far."""

    def __init__(self, block: GPT2Block) -> None:
        self.block = block
        attention, mlp = block.attn, block.mlp
        by_head = (attention.num_heads, attention.head_dim)
        self.qkv = own_part(attention.c_attn.weight.view(-1, 3, *by_head), 2).flatten(1)
        self.qkv_bias = own_part(attention.c_attn.bias.view(3, *by_head), 1).flatten()
        self.merge = own_part(attention.c_proj.weight.view(*by_head, -1), 0).flatten(0, 1)
        self.up = own_part(mlp.c_fc.weight, 1)
        self.up_bias = own_part(mlp.c_fc.bias, 0)
        self.down = own_part(mlp.c_proj.weight, 0)
        self.keys = self.values = torch.empty(0)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has a row for each new token: the whole prompt at first, and then one at a time."""
        block = self.block
        x = x + summed(self.attend(block.ln_1(x)) @ self.merge) + block.attn.c_proj.bias
        hidden = block.mlp.act(block.ln_2(x) @ self.up + self.up_bias)
        return x + summed(hidden @ self.down) + block.mlp.c_proj.bias

    def attend(self, x: Tensor) -> Tensor:
        qkv = (x @ self.qkv + self.qkv_bias).view(len(x), 3, -1, self.block.attn.head_dim)
        queries, keys, values = qkv.permute(1, 2, 0, 3)
        self.keys = torch.cat([self.keys, keys], dim=1)
        self.values = torch.cat([self.values, values], dim=1)
        heads = scaled_dot_product_attention(queries, self.keys, self.values, is_causal=len(x) > 1)
        return heads.transpose(0, 1).flatten(1)


class Vocabulary:
    """This rank's rows of the output layer."""

    def __init__(self, weight: Tensor) -> None:
        self.rows = own_part(weight, 0)
        self.tokens = own_part(torch.arange(len(weight)), 0)

    def likeliest(self, x: Tensor) -> int:
        score, row = (self.rows @ x).max(0)
        own = torch.tensor([score.item(), self.tokens[row].item()], dtype=torch.float64)
        candidates = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(candidates, own)
        _, token = max(candidates, key=lambda candidate: candidate[0].item())
        return int(token)


def decode(model: GPT2LMHeadModel, prompt: list[int], count: int) -> Iterator[int]:
    """Yields the likeliest next token, `count` times or until the text ends."""
    body = model.transformer
    layers = [Layer(block) for block in body.modules() if isinstance(block, GPT2Block)]
    vocabulary = Vocabulary(model.lm_head.weight)
    new = prompt
    for end in range(len(prompt), len(prompt) + count):
        x = body.wte.weight[new] + body.wpe.weight[end - len(new) : end]
        for layer in layers:
            x = layer(x)
        token = vocabulary.likeliest(body.ln_f(x[-1]))
        if token == model.config.eos_token_id:
            return
        yield token
        new = [token]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument("--tokens", type=positive, default=40, help="how many (default: 40)")
    args = parser.parse_args()
    require_launcher()

    model, tokenizer = load(args.model)
    prompt = tokenizer.encode(args.prompt)
    if not prompt:
        sys.exit("the prompt is empty")
    if len(prompt) + args.tokens > model.config.n_positions:
        sys.exit(f"{args.model} holds {model.config.n_positions} tokens, the prompt's included")

    dist.init_process_group(args.backend)
    if dist.get_world_size() > model.config.n_head:
        sys.exit(f"each rank needs an attention head, and {args.model} has {model.config.n_head}")

    start = time.perf_counter()
    with torch.no_grad():
        tokens = list(decode(model, prompt, args.tokens))
    say(str(tokenizer.decode(prompt + tokens)))
    say(f"{len(tokens)} tokens in {time.perf_counter() - start:.2f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
