"""ParameterServerStrategy with a custom loop: the chief drives, workers and ps only serve.

psboot --run_name pss --num_nodes 2 --framework tf_coordinator -- python examples/tf_coordinator.py
"""

import json
import os
import sys
from typing import Any

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    spec = resolver.cluster_spec()
    tf.distribute.Server(spec, resolver.task_type, resolver.task_id, protocol="grpc").join()

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    weights = tf.Variable(tf.zeros([8]))


def replica_step() -> Any:
    x = tf.random.normal([32, 8])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - tf.reduce_sum(x, 1)) ** 2)
    weights.assign_sub(0.03 * tape.gradient(loss, weights))
    return loss


train_step = tf.function(lambda: strategy.reduce("MEAN", strategy.run(replica_step), axis=None))
losses = [
    coordinator.schedule(train_step) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 200)
]
print(f"first loss {float(losses[0].fetch()):.3f}")
coordinator.join()
first, last = float(losses[0].fetch()), float(losses[-1].fetch())
print(f"loss {first:.3f} -> {last:.6f}")

with open(
    os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json"), "w", encoding="utf-8"
) as file:
    json.dump({"loss": last, "workers": resolver.cluster_spec().num_tasks("worker")}, file)
