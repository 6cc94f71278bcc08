"""Lightning, written for one srun task per GPU. At the time limit it saves and requeues itself.

psboot --run_name fit -N 2 --framework slurm --detach --time 60 -- python examples/lightning_fit.py
"""

import argparse
import json
import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", default=os.environ.get("PSBOOT_TRAIN_DIR", "."))
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()


class Line(lightning.LightningModule):
    """Learns to add up its inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def on_train_start(self) -> None:
        print(f"training from step {self.global_step}")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[0].sum(1, keepdim=True))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    strategy="ddp",
    num_nodes=int(os.environ["SLURM_NNODES"]),
    devices=int(os.environ["SLURM_NTASKS_PER_NODE"]),
    max_steps=args.steps,
    default_root_dir=args.out,
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(Line(), DataLoader(TensorDataset(torch.randn(4096, 8)), batch_size=32))

if trainer.is_global_zero:
    with open(os.path.join(args.out, "result.json"), "w", encoding="utf-8") as file:
        json.dump(
            {"loss": trainer.callback_metrics["loss"].item(), "workers": trainer.world_size}, file
        )
