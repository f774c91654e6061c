"""Eight steps of two micro-batches under Lightning, on as many ranks as the argument says."""

import sys
from pathlib import Path

import lightning
import torch

from flopsight.integrations.lightning import MFUCallback

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import tiny


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.model()

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def validation_step(self, batch, index):
        self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader([tiny.batch(5, 9)] * 8, batch_size=None)
    lightning.Trainer(
        accelerator="cpu",
        devices=int(sys.argv[1]),
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        use_distributed_sampler=False,
        logger=lightning.pytorch.loggers.CSVLogger("logs"),
        callbacks=[MFUCallback("record", peak_tflops=1)],
    ).fit(Module(), loader, loader)
