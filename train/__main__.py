"""One task of the cluster, or without --ps_hosts a trainer of its own."""

import os
import signal

import tensorflow as tf
from absl import app

from flags import cluster
from train import data, evaluator, loop
from train.replica import Replica


def main(_: list[str]) -> None:
    # Python would hold a Ctrl-C back for as long as TensorFlow blocks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tf.get_logger().setLevel("ERROR")  # Graph mode is full of deprecation notices.
    # Not the flag's default, because --preload imports the flags before this variable is set.
    train_dir = cluster.TRAIN_DIR.value or os.environ.get("PSBOOT_TRAIN_DIR")
    if not train_dir:
        raise app.UsageError("--train_dir is required outside psboot.")
    job, task, ps_hosts = cluster.JOB_NAME.value, cluster.TASK.value, cluster.PS_HOSTS.value
    if job == "evaluator":
        evaluator.evaluate(data.load(), train_dir)
        return
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True  # Workers and trials may share a GPU.
    # Rewriting so small a graph takes longer than it saves.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    target = ""
    if ps_hosts:
        # A worker talks only to the ps, so it neither waits for other workers nor dies with them.
        config.device_filters.extend(["/job:ps", f"/job:{job}/task:{task}"])
        spec = {"ps": ps_hosts, "worker": cluster.WORKER_HOSTS.value}
        server = tf.distribute.Server(spec, job, task, protocol="grpc", config=config)
        if job == "ps":
            server.join()
        target = server.target

    rows = data.load()
    with tf.Graph().as_default():
        replica = Replica(task, len(cluster.WORKER_HOSTS.value) or 1, len(ps_hosts), rows)
        session = tf.compat.v1.Session(target, config=config)
        if task == 0:
            loop.Chief(session, replica, rows, train_dir).train()
        else:
            loop.follow(session, replica, rows)


if __name__ == "__main__":
    app.run(main)
