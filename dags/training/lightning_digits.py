"""The digit classifier in Lightning, with Ray's own strategy and callback and nothing of this provider."""

from pathlib import Path

import lightning.pytorch as pl
import ray.train
import torch
from digits import load_data, make_model
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
from torch.utils.data import DataLoader


class Classifier(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.network, self.lr = make_model(), lr

    def training_step(self, batch, _):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.network(images), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def train(config):
    trainer = pl.Trainer(
        max_epochs=config["epochs"],
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer = prepare_trainer(trainer)
    model, loader = Classifier(config["lr"]), DataLoader(load_data()[0], batch_size=32, shuffle=True)
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            trainer.fit(model, loader, ckpt_path=Path(folder, RayTrainReportCallback.CHECKPOINT_NAME))
    else:
        trainer.fit(model, loader)
