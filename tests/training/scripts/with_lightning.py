"""torchrun --nnodes 2 with_lightning.py --nodes 2"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pause import pause_once


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        pause_once(self.global_step)


parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--ckpt_path")
options = parser.parse_args()

lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=1,
    num_nodes=options.nodes,
    max_epochs=4,
    log_every_n_steps=1,
    callbacks=[ModelCheckpoint("out", save_last=True)],
)
trainer.fit(
    model := Model(), torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4), ckpt_path=options.ckpt_path
)
if trainer.is_global_zero:
    torch.save(model.state_dict(), "out/model.pt")
