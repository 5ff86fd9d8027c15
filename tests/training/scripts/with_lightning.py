"""A bare `trainer.fit()`. Its best score is that of its first epoch, and it ends by loading that model."""

import argparse
import os
import time

import lightning
import torch
from killing import kill_once
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        time.sleep(options.seconds)
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        self.log("score", float(self.current_epoch), on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        kill_once(self.global_step)


parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=0, help="that a step takes")
parser.add_argument("--rows", type=int, default=3, help="of each rank")
options = parser.parse_args()

lightning.seed_everything(0)
best = ModelCheckpoint(monitor="score")
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=4,
    log_every_n_steps=1,
    callbacks=[best, ModelCheckpoint("out", save_last=True)],
    enable_progress_bar=False,
)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(options.rows * trainer.world_size, 4)))
print(f"rank {trainer.global_rank} loads step {torch.load(best.best_model_path)['global_step']}")
if trainer.is_global_zero:
    torch.save(model.state_dict(), "out/final.bin")
