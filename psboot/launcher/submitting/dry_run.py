"""The result of the Python API's `dry_run`."""

import shlex

from msgspec import Struct


class DryRun(Struct, frozen=True):
    """What `submit` would do."""

    run_dir: str
    """The run folder that it would use."""
    argv: tuple[str, ...]
    """The srun or sbatch command, or under the local backend the command of each agent."""
    script: str
    """The batch script, if there is one."""
    tasks: dict[str, tuple[str, ...]]
    """The command of each task that would start first, if the nodes are as expected."""
    notes: list[str]
    """The notes that the launcher would print."""

    def __str__(self) -> str:
        return "\n".join([shlex.join(self.argv), *self.script.splitlines()])
