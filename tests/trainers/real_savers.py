"""Trains with a real library's saver, and can have the kernel kill it in the middle of a save.

The kill comes from a limit on the size of files, so the library's own code is left as it is.
"""

import argparse
import gc
import hashlib
import json
import os
import resource
import signal
from pathlib import Path

import numpy as np

STEPS, SAVE_EVERY, FATAL_STEP, WIDTH = 12, 2, 10, 200
FOLDER = Path(os.environ["PSBOOT_TRAIN_DIR"])


def batch(step):
    return np.random.default_rng(step).normal(size=(8, WIDTH)).astype("float32")


def before_save(step):
    if ARGUMENTS.kill and step == FATAL_STEP and os.environ["PSBOOT_ATTEMPT"] == "0":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def train_tensorflow():
    import tensorflow as tf

    weights, step = tf.Variable(batch(0).T @ batch(0) / 100), tf.Variable(0)
    checkpoint = tf.train.Checkpoint(weights=weights, step=step)
    manager = tf.train.CheckpointManager(checkpoint, FOLDER, max_to_keep=None)
    checkpoint.restore(ARGUMENTS.resume)
    first = int(step)
    while int(step) < STEPS:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((batch(int(step)) @ weights - 1) ** 2)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))
        if int(step.assign_add(1)) % SAVE_EVERY == 0:
            before_save(int(step))
            manager.save(int(step))
    return first, weights.numpy()


def train_lightning():
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(WIDTH, WIDTH)

        def on_train_start(self):
            self.first = self.global_step

        def on_save_checkpoint(self, _):
            before_save(self.global_step)

        def training_step(self, _):
            return (self.layer(torch.tensor(batch(self.global_step))) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    model = Model()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(FOLDER, save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(max_epochs=STEPS // SAVE_EVERY, callbacks=[saver], logger=False)
    trainer.fit(model, [0] * SAVE_EVERY, ckpt_path=ARGUMENTS.resume)
    return model.first, model.layer.weight.detach().numpy()


def train_distributed_checkpoint():
    import torch
    from torch.distributed import checkpoint

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model.state_dict(), "step": 0}
    if ARGUMENTS.resume:
        checkpoint.load(state, checkpoint_id=ARGUMENTS.resume)
    first = state["step"]
    for step in range(first + 1, STEPS + 1):
        optimizer.zero_grad()
        rows = torch.tensor(batch(step)).chunk(2)[torch.distributed.get_rank()]
        (model(rows) - 1).square().mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            before_save(step)
            checkpoint.save({**state, "step": step}, checkpoint_id=FOLDER / f"step-{step}")
    weights = model.module.weight.detach().numpy()
    del model  # gloo can deadlock if the model outlives the group.
    gc.collect()
    torch.distributed.destroy_process_group()
    return first, weights


parser = argparse.ArgumentParser()
parser.add_argument("library")
parser.add_argument("--resume")
parser.add_argument("--kill", action="store_true")
ARGUMENTS = parser.parse_args()
first_step, final_weights = globals()[f"train_{ARGUMENTS.library}"]()
if os.environ["PSBOOT_RANK"] == "0":
    digest = hashlib.sha256(final_weights.tobytes()).hexdigest()
    (FOLDER / "result.json").write_text(json.dumps({"first_step": first_step, "weights": digest}))
