"""Defines each `--cluster_flags`: the flags that tell a tf_ps trainer its place in the cluster."""

import os
from collections.abc import Sequence

from psboot.base.errors import Refused
from psboot.plan.hook import HOOK
from psboot.plan.python_command import parse_python
from psboot.plan.roles import PS, Role
from psboot.spec.settings import Settings

# The spelling for a trainer that starts no server.
MASTER = "master"
SPELLINGS = {
    "task": ("job_name", "task", "ps_tasks", "ps_hosts", "worker_hosts", "train_dir"),
    "task_index": ("job_name", "task_index", "ps_hosts", "worker_hosts"),
    MASTER: ("master", "task", "ps_tasks", "train_dir"),
}
FLAG_VALUES = {
    "job_name": "{psboot.role}",
    "master": "grpc://{psboot.address}",
    "task": "{psboot.task}",
    "task_index": "{psboot.task}",
    "ps_tasks": "{psboot.num_ps}",
    "ps_hosts": "{psboot.ps_hosts}",
    "worker_hosts": "{psboot.worker_hosts}",
    "train_dir": "{psboot.train_dir}",
}


def flag_words(names: Sequence[str]) -> list[str]:
    """Return these flags, with placeholders for their values."""
    return [f"--{name}={FLAG_VALUES[name]}" for name in names]


def flags_for(settings: Settings, role: Role) -> tuple[str, ...]:
    """Return the names of the flags that a task gets."""
    if settings.cluster_flags == MASTER and role.name == PS.name:
        # A --ps_command starts its own server, so it needs the hosts.
        return SPELLINGS["task"] if settings.ps_command else ()
    if settings.cluster_flags == MASTER and role.is_observer:
        return ("train_dir",)  # It has no server, and reads the checkpoints by itself.
    return SPELLINGS[settings.cluster_flags]


def with_server(argv: Sequence[str], role: Role) -> list[str]:
    """Return a command that starts a TensorFlow server, and then a worker's script in that process."""
    python = parse_python(argv)
    if python is None:
        raise Refused(
            f"--cluster_flags master starts a server inside the trainer's process, and cannot enter "
            f"{argv[0]!r} with these arguments. Give `python FILE.py` or `python -m MODULE`, and "
            "move what a wrapper does to --setup or --env."
        )
    script = () if role.name == PS.name else (python.kind, python.target, *python.arguments)
    return [*python.interpreter, os.path.join(HOOK, "tf_server.py"), *script]
