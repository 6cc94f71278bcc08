"""A stock between-graph TensorFlow trainer, with no device filters and a ps that never exits."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
tf.flags.DEFINE_string("job_name", "", "ps or worker")
tf.flags.DEFINE_integer("task", 0, "Index within the job")
tf.flags.DEFINE_integer("ps_tasks", 0, "Number of parameter servers")
tf.flags.DEFINE_list("ps_hosts", [], "Parameter servers")
tf.flags.DEFINE_list("worker_hosts", [], "Workers")
tf.flags.DEFINE_string("train_dir", "", "Checkpoint folder")
FLAGS = tf.flags.FLAGS


def main(_):
    cluster = tf.train.ClusterSpec({"ps": FLAGS.ps_hosts, "worker": FLAGS.worker_hosts})
    server = tf.train.Server(cluster, job_name=FLAGS.job_name, task_index=FLAGS.task)
    if FLAGS.job_name == "ps":
        server.join()
    is_chief, workers = FLAGS.task == 0, len(FLAGS.worker_hosts)
    device = f"/job:worker/task:{FLAGS.task}"
    with tf.device(tf.train.replica_device_setter(worker_device=device, cluster=cluster)):
        x = tf.placeholder(tf.float32, [None])
        slope = tf.get_variable("slope", initializer=0.0)
        loss = tf.reduce_mean((slope * x - 3 * x) ** 2)
        descent = tf.train.GradientDescentOptimizer(0.1)
        optimizer = tf.train.SyncReplicasOptimizer(descent, workers, workers)
        step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    hooks = [optimizer.make_session_run_hook(is_chief), tf.train.StopAtStepHook(last_step=100)]
    with tf.train.MonitoredTrainingSession(
        server.target, is_chief, FLAGS.train_dir, hooks=hooks
    ) as session:
        while not session.should_stop():
            learnt, _ = session.run([slope, step], {x: np.random.default_rng().normal(size=16)})
    print(f"slope {learnt:.2f}")


if __name__ == "__main__":
    tf.app.run()
