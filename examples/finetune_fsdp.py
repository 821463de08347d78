"""Fine-tunes distilgpt2 on a text file with FSDP2: each rank holds a shard of every parameter.

torchrun --nproc-per-node 2 examples/finetune_fsdp.py book.txt --save tuned
"""

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from finetuning import parse_arguments, prepare, train


def main() -> None:
    args = parse_arguments(__doc__)
    model, tokenizer, samples = prepare(args)

    dist.init_process_group(args.backend)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    train(model, samples, args)

    if args.save:
        # Gathering the shards is a collective call, so every rank takes part.
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if dist.get_rank() == 0:
            # The output layer is tied to the embedding, so it need not be saved twice.
            distinct = {name: weights[name] for name, _ in model.named_parameters()}
            model.save_pretrained(args.save, state_dict=distinct)
            tokenizer.save_pretrained(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
