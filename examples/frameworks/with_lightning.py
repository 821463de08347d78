"""Trains and validates a tiny model with Lightning.

torchrun --nproc-per-node 2 examples/frameworks/with_lightning.py
"""

import os

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import toy


class Regression(LightningModule):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.make_model()

    def training_step(self, batch: toy.Batch) -> torch.Tensor:
        return toy.loss_of(self.model, batch)

    def validation_step(self, batch: toy.Batch) -> None:
        self.log("loss", toy.loss_of(self.model, batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return toy.make_optimizer(self.model)


def main() -> None:
    args = toy.parse_arguments(toy.make_parser(__doc__))
    trainer = Trainer(
        strategy=DDPStrategy(process_group_backend=args.backend),
        accelerator="cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    module, loader = Regression(), DataLoader(toy.make_dataset(), toy.BATCH)
    trainer.fit(module, loader)
    [metrics] = trainer.validate(module, loader, verbose=False)
    toy.finish(module.model.state_dict(), metrics["loss"], args.save)


if __name__ == "__main__":
    main()
