"""MultiWorkerMirroredStrategy with a custom loop.

psboot --run_name mirrored --num_nodes 2 --framework tf_mirrored -- python examples/tf_mirrored.py
"""

import json
import os
from typing import Any

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Reads TF_CONFIG.
tf.random.set_seed(int(os.environ["PSBOOT_SEED"]))
with strategy.scope():
    weights = tf.Variable(tf.zeros([8]), aggregation=tf.VariableAggregation.MEAN)


def replica_step() -> Any:
    x = tf.random.normal([32, 8])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - tf.reduce_sum(x, 1)) ** 2)
    weights.assign_sub(0.1 * tape.gradient(loss, weights))  # Averaged over all workers.
    return loss


train_step = tf.function(lambda: strategy.reduce("MEAN", strategy.run(replica_step), axis=None))
losses = [float(train_step()) for _ in range(50)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")

if strategy.cluster_resolver.task_id == 0:
    path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"loss": losses[-1], "workers": strategy.num_replicas_in_sync}, file)
