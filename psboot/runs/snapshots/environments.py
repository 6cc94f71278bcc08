"""Makes uv, pixi and poetry use the user's own environment from a `--snapshot` copy, unchanged.

Each would otherwise install the copy into that environment, or make an empty one for it.
"""

import contextlib
import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence

from psboot.runs.snapshots.levels import text_of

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


def may_import_tree(root: str, words: Sequence[str], environ: Mapping[str, str]) -> bool:
    """Tell whether a Python that the words may start has the tree installed as editable."""
    if any(word.endswith(("activate", "conda", "mamba")) or word == "module" for word in words):
        # The environment is chosen only on the node, so any tree that can be installed counts.
        return any(os.path.exists(f"{root}/{name}") for name in ("pyproject.toml", "setup.py"))
    pythons = ("python", *(word for word in words if re.search(r"(^|/)python[0-9.]*$", word)))
    programs = filter(None, map(shutil.which, pythons))
    prefixes = {
        *(os.path.dirname(os.path.dirname(program)) for program in programs),
        *(environ.get(name, "") for name in ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")),
        *(".venv", f"{root}/.venv", os.path.expanduser("~/.local")),
        *glob.glob(f"{glob.escape(root)}/.pixi/envs/*"),
    }
    sites = (f"{glob.escape(prefix)}/lib/python*/site-packages/*" for prefix in prefixes if prefix)
    return any(_leads_to(root, path) for site in sites for path in glob.glob(site))


def _leads_to(root: str, installed: str) -> bool:
    """Tell whether an entry of site-packages is a link into the tree, or a file that names it."""
    roots = (f"{root}/", f"{os.path.realpath(root)}/")
    if os.path.islink(installed):
        return os.path.realpath(installed).startswith(roots)
    if not (installed.endswith((".pth", ".egg-link")) or "editable" in os.path.basename(installed)):
        return False
    text = re.sub(r"""['"\n]|$""", "/", text_of(installed))
    return any(each in text for each in roots)
