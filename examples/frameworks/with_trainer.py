"""Trains and evaluates a tiny GPT-2 with Hugging Face's Trainer.

torchrun --nproc-per-node 2 examples/frameworks/with_trainer.py
"""

import tempfile

import allfold.torch
import torch
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import toy

VOCABULARY = 32
LENGTH = 16


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4)
    config.bos_token_id = config.eos_token_id = None
    return GPT2LMHeadModel(config)


def make_dataset() -> TensorDataset:
    """Rows of tokens that count up from a random one."""
    seeded = torch.Generator().manual_seed(0)
    starts = torch.randint(VOCABULARY, (toy.SAMPLES, 1), generator=seeded)
    return TensorDataset((starts + torch.arange(LENGTH)) % VOCABULARY)


def collate(samples: list[toy.Batch]) -> dict[str, torch.Tensor]:
    tokens = torch.stack([row for (row,) in samples])
    return {"input_ids": tokens, "labels": tokens}


def main() -> None:
    args = toy.parse_arguments(toy.make_parser(__doc__))
    if args.backend == "allfold":
        # Before `TrainingArguments`, which makes the process group and asks for Gloo.
        allfold.torch.replace_gloo()

    model, dataset = make_model(), make_dataset()
    with tempfile.TemporaryDirectory() as output:
        settings = TrainingArguments(
            output,
            use_cpu=True,
            per_device_train_batch_size=toy.BATCH,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, settings, data_collator=collate, train_dataset=dataset)
        trainer.train()
        loss = trainer.evaluate(dataset)["eval_loss"]
    toy.finish(model.state_dict(), loss, args.save)


if __name__ == "__main__":
    main()
