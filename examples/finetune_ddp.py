"""Fine-tunes distilgpt2 on a text file with DDP: every rank holds the whole model.

torchrun --nproc-per-node 2 examples/finetune_ddp.py book.txt --save tuned
"""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from finetuning import parse_arguments, prepare, train


def main() -> None:
    args = parse_arguments(__doc__)
    model, tokenizer, samples = prepare(args)

    dist.init_process_group(args.backend)
    train(DistributedDataParallel(model, gradient_as_bucket_view=True), samples, args)

    if args.save and dist.get_rank() == 0:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
