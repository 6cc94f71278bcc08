"""Makes uv, pixi and poetry use the user's own environment from a `--snapshot` copy, unchanged.

Each would otherwise install the copy into that environment, or make an empty one for it.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable, Mapping

_PIXI_CONFIG = os.path.join(os.path.dirname(__file__), "pixi_config.toml")
_POETRY_SECONDS = 60


def project_folders(root: str, names: Iterable[str]) -> list[str]:
    """Return the current folder, the tree's root, and the folders in it that hold a project."""
    projects = (name for name in names if name.endswith(("pyproject.toml", "pixi.toml")))
    return [".", root, *(os.path.join(root, os.path.dirname(name)) for name in projects)]


def pixi_configs(root: str, names: Iterable[str]) -> dict[str, str]:
    """Return the files that a copy needs where pixi names an environment after the tree's path."""
    return {
        os.path.relpath(f"{folder}/.pixi/config.toml", root): _PIXI_CONFIG
        for folder in project_folders(root, names)[1:]
        if os.path.islink(f"{folder}/.pixi/envs")
    }


def keeping_environments(
    folders: list[str], commands: str, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return `environ` with what the tools need. `commands` is all text that may call them."""
    defaults = {}
    if "UV_PROJECT_ENVIRONMENT" in environ or any(os.path.isdir(f"{f}/.venv") for f in folders):
        defaults["UV_NO_SYNC"] = "1"
    if any(os.path.isdir(f"{folder}/.pixi/envs") for folder in folders):
        defaults["PIXI_NO_INSTALL"] = "true"
    result = {**defaults, **environ}
    if path := poetry_environment(commands):
        result["VIRTUAL_ENV"] = path
        if result.get("CONDA_DEFAULT_ENV") == "base":  # Poetry would then ignore VIRTUAL_ENV.
            del result["CONDA_DEFAULT_ENV"]
    return result


def poetry_environment(commands: str) -> str | None:
    """Return the environment that `poetry run` uses here, if the commands only run things in it."""
    calls = re.findall(r"\bpoetry\s+(?:-\S+\s+)*(\w+)", commands)
    if set(calls) == {"run"}:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ("poetry", "env", "info", "--path")
            answer = subprocess.run(query, capture_output=True, check=True, timeout=_POETRY_SECONDS)
            return os.fsdecode(answer.stdout).rstrip("\n")
    return None
