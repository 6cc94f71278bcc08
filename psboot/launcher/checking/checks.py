"""Checks of single flag values, made before anything is created or submitted.

Each check raises Refused for a bad value.
"""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, current_folder, nearest_existing
from psboot.plan.command import staged_name
from psboot.plan.container import RUNTIMES
from psboot.plan.placeholders import names_in
from psboot.plan.python_command import parse_python
from psboot.spec.settings import Settings

_MAX_NAME_BYTES = 128


def run_name(name: str | None) -> str:
    if not name:
        raise Refused("--run_name is required, as in `psboot --run_name first_try`. See --help.")
    if "/" in name or "\\" in name or name in (".", "..") or name.startswith("~"):
        raise Refused(
            f"--run_name {name!r} looks like a path. Give a plain name, and the folder "
            "with --base_folder."
        )
    is_malformed = not name.isprintable() or name != name.strip() or name.startswith("-")
    if is_malformed or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        raise Refused(
            f"--run_name {name[:140]!r} cannot name a job and a folder. Use up to "
            f"{_MAX_NAME_BYTES} printable bytes, with no dash in front or space at either end."
        )
    return name


def writable_folder(path: str) -> str:
    """Check that the folder `path` can be created, and return its longest existing prefix."""
    existing = nearest_existing(path)
    if not os.path.isdir(existing):
        raise Refused(f"{existing} is not a folder. Choose another --base_folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise Refused(f"{existing} is not writable. Choose another --base_folder.")
    return existing


def command(words: Sequence[str], settings: Settings) -> None:
    """Check that a command's program exists, and also its Python script or module."""
    program = words[0]
    # With a placeholder, --setup or a container, the program can be found only on the nodes.
    if names_in([program]) or settings.setup or settings.container:
        return
    executable = shutil.which(program, path=dict(settings.env).get("PATH"))
    if executable is None and "PATH" in dict(settings.env):
        return
    if executable is None:
        problem = f"the command {program!r} was not found. Check its spelling and PATH."
        if os.path.isfile(program):
            problem = (
                f"{program} cannot be run by itself. Name its interpreter: -- python {program}"
            )
        elif " " in program:
            problem = f"the command {program!r} is one word. Leave out the quotes around it."
        raise Refused(problem)
    python = parse_python(words)
    if python is None or names_in([python.target]):
        return
    if python.kind == "script" and not os.path.exists(python.target):
        raise Refused(f"the script {python.target!r} is not in {current_folder()}. Check its path.")
    is_same_environment = os.path.dirname(os.path.abspath(executable)) == os.path.dirname(
        sys.executable
    )
    if (
        python.kind == "-m"
        and is_same_environment
        and "PYTHONPATH" not in dict(settings.env)
        and not has_module(python.target)
    ):
        raise Refused(f"there is no module {python.target!r} for {executable}. Install it.")


def has_module(name: str) -> bool:
    """Tell whether a module's top-level package exists. Looking deeper would import it."""
    top = name.partition(".")[0]
    try:
        in_folder = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
        return (in_folder or importlib.util.find_spec(top)) is not None
    except (ImportError, ValueError):
        return False


def tensorflow_is_installed() -> None:
    if not has_module("tensorflow"):
        raise Refused(
            "the reference trainer needs TensorFlow. Install psboot with the [tensorflow] extra "
            "(or `pip install tensorflow`), or give your own command after `--`."
        )


def container(settings: Settings) -> str:
    """Check --container, and return the image's absolute path."""
    image = settings.container
    if not image:
        return ""
    if "://" in image:
        raise Refused(
            f"every task would fetch {image}. Run `apptainer pull image.sif {image}` once, and name that file."
        )
    if not os.path.exists(absolute(image)):
        raise Refused(f"--container: there is no image {absolute(image)}. Check its path.")
    if not settings.setup and not any(map(shutil.which, RUNTIMES)):
        raise Refused(
            "--container needs apptainer or singularity, and neither is on PATH. If the nodes "
            "get it from a module, add --setup 'module load apptainer'."
        )
    return absolute(image)


def container_mounts(settings: Settings) -> tuple[str, ...]:
    """Return the mounts with absolute sources, unchecked: a source may exist only on the nodes."""
    parts = (mount.partition(":") for mount in settings.container_mount)
    return tuple(absolute(source) + colon + rest for source, colon, rest in parts if source)


def bash_lines(flag: str, lines: Sequence[str]) -> None:
    """Check the bash syntax of each line, without running it."""
    for line in lines:
        result = subprocess.run(
            ["bash", "-O", "extglob", "-nc", line], capture_output=True, check=False
        )
        if result.returncode:
            problem = os.fsdecode(result.stderr).strip().splitlines()[0].rpartition(": line ")[2]
            raise Refused(f"{flag} {line!r} is not a whole command for bash: line {problem}.")


def stage(paths: Sequence[str]) -> tuple[str, ...]:
    """Check the --stage paths, and return them as absolute paths without duplicates."""
    sources = tuple(dict.fromkeys(absolute(path) for path in paths))
    names = [staged_name(source) for source in sources]
    for source, name in zip(sources, names, strict=True):
        is_copyable = os.path.isfile(source) or os.path.isdir(source)
        if not all(paths) or not name or not is_copyable or not os.access(source, os.R_OK):
            raise Refused(f"--stage needs a readable file or folder, and {source} is none.")
        if names.count(name) > 1:
            raise Refused(f"two --stage paths are called {name}. Stage a folder above them.")
    return sources
