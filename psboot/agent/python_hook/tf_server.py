"""Starts a task's TensorFlow server, for `--cluster_flags master`.

A worker's arguments are "script", "-m" or "-c", its target and the target's arguments. The target
runs in this process, since a `py_func` works only there. A ps has no arguments, and only serves.
This file runs in the trainer's interpreter, which may not have psboot.
"""

import json
import os
import runpy
import sys


def _start_server() -> object:
    import tensorflow.compat.v1 as tf

    config = json.loads(os.environ["TF_CONFIG"])
    job, index = config["task"]["type"], config["task"]["index"]
    cluster = config["cluster"]
    if (
        job != "ps"
    ):  # A session waits for every task that its server knows, so leave out the others.
        cluster[job] = {index: cluster[job][index]}
    server = tf.train.Server(cluster, job, index, "grpc")
    if job == "ps":
        server.join()
    return server


def _set_import_path(kind: str, target: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        first = {"-c": "", "-m": os.getcwd()}.get(kind, os.path.dirname(os.path.realpath(target)))
        sys.path[0] = first


def main() -> None:
    kind, target, *arguments = sys.argv[1:] or ("-c", "")
    sys.argv[:] = [target if kind == "script" else kind, *arguments]
    _set_import_path(kind, target)
    _servers.append(_start_server())
    if kind == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif kind == "-c":
        exec(compile(target, "<string>", "exec"), globals())  # noqa: S102
    else:
        runpy.run_path(os.path.abspath(target), run_name="__main__")


# The server must last as long as the process.
_servers = []  # type: ignore[var-annotated]
if __name__ == "__main__":
    main()
