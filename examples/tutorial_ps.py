"""The tutorial's parameter-server script: asynchronous TensorFlow, resuming from its checkpoint.

psboot --run_name ps -N 2 -- python examples/tutorial_ps.py
"""

import time

import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.flags.DEFINE_string("job_name", "", "ps or worker")
tf.flags.DEFINE_integer("task", 0, "Index within the job")
tf.flags.DEFINE_integer("ps_tasks", 0, "Number of parameter servers")
tf.flags.DEFINE_list("ps_hosts", [], "Parameter servers")
tf.flags.DEFINE_list("worker_hosts", [], "Workers")
tf.flags.DEFINE_string("train_dir", "", "Checkpoint folder")
FLAGS = tf.flags.FLAGS

cluster = tf.train.ClusterSpec({"ps": FLAGS.ps_hosts, "worker": FLAGS.worker_hosts})
device = f"/job:{FLAGS.job_name}/task:{FLAGS.task}"
config = tf.ConfigProto(device_filters=["/job:ps", device])  # No worker waits for another.
server = tf.train.Server(cluster, FLAGS.job_name, FLAGS.task, config=config)
if FLAGS.job_name == "ps":
    server.join()

with tf.device(tf.train.replica_device_setter(worker_device=device, cluster=cluster)):
    loss = (tf.get_variable("slope", initializer=0.0) - 3) ** 2
    global_step = tf.train.get_or_create_global_step()
    train = tf.train.GradientDescentOptimizer(0.003).minimize(loss, global_step)

# The chief's session saves to the folder, and restores from it if it holds a checkpoint.
with tf.train.MonitoredTrainingSession(
    server.target, FLAGS.task == 0, FLAGS.train_dir, save_checkpoint_steps=50, config=config
) as session:
    step = session.run(global_step)
    print(f"starting at step {step}")
    while step < 500:
        time.sleep(0.2)  # This stands in for the work of a real model.
        step, _ = session.run([global_step, train])
    print(f"finished at step {step}: loss {session.run(loss):.4f}")
