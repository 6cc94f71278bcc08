"""A stock asynchronous trainer with MonitoredTrainingSession. It knows nothing of psboot.

psboot --run_name async -N 2 --max_worker_restarts 2 -- python examples/tf_between_graph.py
"""

import json
import os

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.flags.DEFINE_string("job_name", "", "ps or worker")
tf.flags.DEFINE_integer("task", 0, "Index within the job")
tf.flags.DEFINE_integer("ps_tasks", 0, "Number of parameter servers")
tf.flags.DEFINE_list("ps_hosts", [], "Parameter servers")
tf.flags.DEFINE_list("worker_hosts", [], "Workers")
tf.flags.DEFINE_string("train_dir", "", "Checkpoint folder")
tf.flags.DEFINE_integer("steps", 500, "The last global step")
FLAGS = tf.flags.FLAGS

cluster = tf.train.ClusterSpec({"ps": FLAGS.ps_hosts, "worker": FLAGS.worker_hosts})
device = f"/job:{FLAGS.job_name}/task:{FLAGS.task}"
config = tf.ConfigProto(device_filters=["/job:ps", device])  # No worker waits for another.
server = tf.train.Server(cluster, FLAGS.job_name, FLAGS.task, config=config)
if FLAGS.job_name == "ps":
    server.join()

with tf.device(tf.train.replica_device_setter(worker_device=device, cluster=cluster)):
    x = tf.placeholder(tf.float32, [None])
    loss = tf.reduce_mean((tf.get_variable("slope", initializer=0.0) * x - 3 * x) ** 2)
    global_step = tf.train.get_or_create_global_step()
    train = tf.train.GradientDescentOptimizer(0.02).minimize(loss, global_step)

hooks = [tf.train.StopAtStepHook(last_step=FLAGS.steps)]
with tf.train.MonitoredTrainingSession(
    server.target, FLAGS.task == 0, FLAGS.train_dir, hooks=hooks, config=config
) as session:
    local_steps = 0
    while not session.should_stop():
        error, step, _ = session.run(
            [loss, global_step, train], {x: np.random.default_rng().normal(size=16)}
        )
        if local_steps % 100 == 0:
            print(f"step {step}: loss {error:.4f}")
        local_steps += 1

if FLAGS.task == 0:
    with open(os.path.join(FLAGS.train_dir, "result.json"), "w", encoding="utf-8") as file:
        json.dump({"loss": float(error), "workers": len(FLAGS.worker_hosts)}, file)
