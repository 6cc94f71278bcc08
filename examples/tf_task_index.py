"""A trainer with the flags of TensorFlow's guide to distributed training.

psboot --run_name guide -N 2 --cluster_flags task_index -- python examples/tf_task_index.py
"""

import json
import os

import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("job_name", "", "ps or worker")
flags.DEFINE_integer("task_index", 0, "Index within the job")
flags.DEFINE_list("ps_hosts", [], "Parameter servers")
flags.DEFINE_list("worker_hosts", [], "Workers")
FLAGS = flags.FLAGS


def main(_: list[str]) -> None:
    tf.disable_eager_execution()
    cluster = tf.train.ClusterSpec({"ps": FLAGS.ps_hosts, "worker": FLAGS.worker_hosts})
    device = f"/job:{FLAGS.job_name}/task:{FLAGS.task_index}"
    config = tf.ConfigProto(device_filters=["/job:ps", device])  # No worker waits for another.
    server = tf.train.Server(cluster, FLAGS.job_name, FLAGS.task_index, config=config)
    if FLAGS.job_name == "ps":
        server.join()

    with tf.device(tf.train.replica_device_setter(worker_device=device, cluster=cluster)):
        x = tf.random.normal([16])
        loss = tf.reduce_mean((tf.get_variable("slope", initializer=0.0) * x - 3 * x) ** 2)
        train = tf.train.GradientDescentOptimizer(0.02).minimize(loss)

    is_chief = FLAGS.task_index == 0
    supervisor = tf.train.Supervisor(is_chief=is_chief, recovery_wait_secs=1)
    with supervisor.managed_session(server.target, config) as session:
        losses = [float(session.run([loss, train])[0]) for _ in range(300)]
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")

    if is_chief:
        path = os.path.join(os.environ["PSBOOT_TRAIN_DIR"], "result.json")
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"loss": losses[-1], "workers": len(FLAGS.worker_hosts)}, file)


app.run(main)
