"""A trainer in the style of TF-Slim: it takes --master, and starts no server.

psboot --run_name slim -N 2 --cluster_flags master -- python examples/tf_master.py
"""

import json
import os

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

flags.DEFINE_string("master", "", "The address of this worker's server")
flags.DEFINE_integer("task", 0, "Index of this worker")
flags.DEFINE_integer("ps_tasks", 0, "Number of parameter servers")
flags.DEFINE_string("train_dir", "", "Checkpoint folder")
FLAGS = flags.FLAGS


def main(_: list[str]) -> None:
    tf.disable_eager_execution()
    random = np.random.default_rng(FLAGS.task)
    with tf.device(tf.train.replica_device_setter(FLAGS.ps_tasks)):
        # A py_func works only if the server is in this process.
        x = tf.py_func(lambda: random.normal(size=16).astype(np.float32), [], tf.float32)
        loss = tf.reduce_mean((tf.get_variable("slope", initializer=0.0) * x - 3 * x) ** 2)
        step = tf.train.get_or_create_global_step()
        train = tf.train.GradientDescentOptimizer(0.02).minimize(loss, step)

    supervisor = tf.train.Supervisor(
        is_chief=FLAGS.task == 0, logdir=FLAGS.train_dir, recovery_wait_secs=1
    )
    with supervisor.managed_session(FLAGS.master) as session:
        losses = [float(session.run([loss, train])[0]) for _ in range(300)]
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.6f}")

    if FLAGS.task == 0:
        with open(os.path.join(FLAGS.train_dir, "result.json"), "w", encoding="utf-8") as file:
            json.dump({"loss": losses[-1], "workers": int(os.environ["PSBOOT_NUM_WORKERS"])}, file)


app.run(main)
