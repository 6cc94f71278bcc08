r"""MultiWorkerMirroredStrategy, with batches that a tf.data service computes.

psboot --run_name fed -N 2 --framework tf_mirrored \
  --service 'data=python examples/tf_data_server.py {psboot.port}' \
  -- python examples/tf_data_training.py {psboot.service.data}
"""

import json
import os
import sys
from typing import Any

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Reads TF_CONFIG.
with strategy.scope():
    weights = tf.Variable(tf.zeros([8]), aggregation=tf.VariableAggregation.MEAN)

# Everything above `distribute` runs in the service. The workers share one job, so each batch goes
# to only one of them.
batches = tf.data.Dataset.counter().map(lambda n: tf.random.stateless_normal([32, 8], [n, 0]))
batches = batches.apply(
    tf.data.experimental.service.distribute("parallel_epochs", f"grpc://{sys.argv[1]}", "training")
)


def replica_step(x: Any) -> Any:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - tf.reduce_sum(x, 1)) ** 2)
    weights.assign_sub(0.1 * tape.gradient(loss, weights))  # Averaged over all workers.
    return loss


train_step = tf.function(lambda x: strategy.reduce("MEAN", strategy.run(replica_step, (x,)), None))
losses = [float(train_step(x)) for x in batches.take(50)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")

if strategy.cluster_resolver.task_id == 0:
    path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"loss": losses[-1], "workers": strategy.num_replicas_in_sync}, file)
