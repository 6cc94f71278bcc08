"""Asks `uv run`, `pixi run` or `conda run` once which Python it starts, and with which variables."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from psboot.agent.processes.children import Children
from psboot.agent.processes.spawn import spawn
from psboot.base.threads import in_thread

# A change to one of these makes the wrapper install something, so it must run again.
PROJECT_FILES = ("pyproject.toml", "uv.lock", "pixi.toml", "pixi.lock", ".python-version")
_DESCRIBE = os.path.join(os.path.dirname(__file__), "describe_python.py")
# If an activation script passes this rank on, its result is not the same for all tasks.
_ODD_RANK = "731904628"
_RANKS = (
    "RANK",
    "LOCAL_RANK",
    "PSBOOT_RANK",
    "PSBOOT_LOCAL_RANK",
    "PSBOOT_TASK",
    "SLURM_PROCID",
    "SLURM_LOCALID",
)


class Activation(Struct, frozen=True):
    """What a wrapper does before it starts Python."""

    python: str
    # Each variable that it changes, with its value before and after. None means unset.
    changes: dict[str, tuple[str | None, str | None]]

    def applied_to(self, env: Mapping[str, str]) -> dict[str, str] | None:
        """Return a task's variables behind the wrapper, or None if they cannot be foretold."""
        if any(env.get(name) != before for name, (before, _) in self.changes.items()):
            return None
        changed = {**env, **{name: after for name, (_, after) in self.changes.items()}}
        return {name: value for name, value in changed.items() if value is not None}


async def activate(
    children: Children, command: Sequence[str], env: Mapping[str, str], out: int, path: str
) -> Activation:
    """Run `command`, which ends with the name of Python. `path` is for its answer. Raises OSError."""
    env = {**env, **dict.fromkeys(_RANKS, _ODD_RANK)}
    start = in_thread(spawn, [*command, _DESCRIBE, path], env, {1: out, 2: out})
    child = await children.adopt(start, is_helper=True)
    if await child.exit_code:
        raise OSError(f"`{command[0]} run` has failed; see the node's log")
    python, folder, seen = json.loads(await in_thread(Path(path).read_bytes))
    changes = {n: (env.get(n), seen.get(n)) for n in {*env, *seen} if env.get(n) != seen.get(n)}
    if folder != os.getcwd() or any(_ODD_RANK in str(pair) for pair in changes.values()):
        raise OSError(f"`{command[0]} run` changes the folder, or goes by the task's rank")
    return Activation(python, changes)
