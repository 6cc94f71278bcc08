"""Lightning under DDP, which reads the rank when it is imported."""

import sys

WAS_PRELOADED = "lightning" in sys.modules

import lightning
import observe
import torch
import torchmetrics

RANKS = [
    lightning.pytorch.utilities.rank_zero_only.rank,
    torchmetrics.utilities.prints.rank_zero_only.rank,
]
losses = []


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        losses.append((loss := self.layer(batch).square().mean()).item().hex())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


lightning.seed_everything(1)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **quiet)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.randn(32, 4), 4))
del trainer
observe.finish(
    was_preloaded=WAS_PRELOADED, losses=losses, ranks=RANKS, pools=torch.get_num_threads()
)
