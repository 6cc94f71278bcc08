"""The evaluator task: scores each checkpoint on the test data, up to that of the last step."""

import json
import os
import time

import numpy as np
import tensorflow as tf

from flags import training
from train import model
from train.checkpoints import SCORED, checkpoints_in
from train.data import Rows


def evaluate(rows: Rows, folder: str) -> None:
    eval_folder = os.path.join(folder, os.path.dirname(SCORED))
    os.makedirs(eval_folder, exist_ok=True)
    weights = model.create_weights(rows.x_train.shape[1], rows.classes)
    writer = tf.summary.create_file_writer(eval_folder)
    with open(os.path.join(folder, SCORED), "a+", encoding="utf-8") as scores:
        scores.seek(0)
        last = max((json.loads(line)["step"] for line in scores if line.endswith("\n")), default=0)
        while last < training.MAX_STEPS.value:
            waiting = [(step, path) for step, path in checkpoints_in(folder).items() if step > last]
            if not waiting:
                time.sleep(0.1)
            for last, path in waiting:
                try:
                    reader = tf.train.load_checkpoint(path)
                    for weight in weights:
                        weight.assign(reader.get_tensor(weight.name.partition(":")[0]))
                except (tf.errors.NotFoundError, ValueError):
                    print(f"step {last}: its checkpoint is gone")
                    continue
                predictions = model.logits(weights, rows.x_test).numpy().argmax(axis=1)
                accuracy = float(np.mean(predictions == rows.y_test))
                with writer.as_default():
                    tf.summary.write(
                        "test_accuracy", accuracy, step=last, metadata=_scalar_metadata()
                    )
                writer.flush()
                print(
                    json.dumps({"step": last, "test_accuracy": accuracy}), file=scores, flush=True
                )
                print(f"step {last}: test accuracy {accuracy:.4f}")


def _scalar_metadata() -> object:
    """Mark a summary as a scalar. `tf.summary.scalar` would need TensorBoard to be installed."""
    metadata = tf.compat.v1.SummaryMetadata()
    metadata.plugin_data.plugin_name = "scalars"
    return metadata
