r"""A whole ParameterServerStrategy trainer: it saves, stops on the signal, resumes and is scored.

psboot --run_name whole -N 2 --framework tf_coordinator --evaluator --max_restarts 2 \
  --checkpoint '{psboot.train_dir}/ckpt-*' -- python examples/tf_parameter_server.py
"""

import argparse
import json
import os
import signal
import threading
from pathlib import Path
from typing import Any

import tensorflow as tf

FEATURES = 8
FOLDER = Path(os.environ["PSBOOT_TRAIN_DIR"])


def loss_of(weights: Any, rows: int) -> Any:
    inputs = tf.random.normal([rows, FEATURES])
    return tf.reduce_mean((tf.linalg.matvec(inputs, weights) - tf.reduce_sum(inputs, 1)) ** 2)


def train(resolver: Any, steps: int, save_steps: int) -> None:
    """Run the chief, which hands steps to the workers and saves between rounds of them."""
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = tf.Variable(tf.zeros([FEATURES]))
    step = tf.Variable(0)
    checkpoint = tf.train.Checkpoint(weights=weights, step=step)
    manager = tf.train.CheckpointManager(checkpoint, FOLDER, max_to_keep=3)
    if path := os.environ.get("PSBOOT_CHECKPOINT"):
        checkpoint.restore(path).assert_consumed()
        print(f"resuming from step {int(step)}")

    def update() -> None:
        with tf.GradientTape() as tape:
            loss = loss_of(weights, 32)
        weights.assign_sub(0.03 * tape.gradient(loss, weights))

    # The handler only takes note. psboot keeps the servers up until the chief has saved and left.
    must_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_stop.set())
    train_step = tf.function(lambda: strategy.run(update))
    while int(step) < steps and not must_stop.is_set():
        count = min(save_steps, steps - int(step))
        for _ in range(count):
            coordinator.schedule(train_step)
        coordinator.join()
        manager.save(step.assign_add(count))
        print(f"saved step {int(step)}")


def evaluate(steps: int, workers: int) -> None:
    """Score each new checkpoint, until the last one."""
    weights, step = tf.Variable(tf.zeros([FEATURES])), tf.Variable(0)
    for path in tf.train.checkpoints_iterator(str(FOLDER)):
        try:
            tf.train.Checkpoint(weights=weights, step=step).restore(path).assert_consumed()
        except tf.errors.NotFoundError:
            continue  # The chief has already removed it.
        result = {"workers": workers, "step": int(step), "loss": float(loss_of(weights, 1024))}
        print(f"step {result['step']}: loss {result['loss']:.6f}")
        (FOLDER / "result.json").write_text(json.dumps(result))
        if int(step) >= steps:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save_steps", type=int, default=50)
    arguments = parser.parse_args()
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        train(resolver, arguments.steps, arguments.save_steps)
    elif resolver.task_type == "evaluator":
        evaluate(arguments.steps, resolver.cluster_spec().num_tasks("worker"))
    else:
        spec = resolver.cluster_spec()
        tf.distribute.Server(spec, resolver.task_type, resolver.task_id, protocol="grpc").join()


if __name__ == "__main__":
    main()
