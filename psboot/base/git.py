"""Asks git which files a project has, and which version of them."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from psboot.base.errors import Refused

_VERSION_SECONDS = 2


class CodeVersion(NamedTuple):
    """The version of a working tree. What git cannot tell is None."""

    commit: str | None = None
    has_changes: bool | None = None
    # A digest of the code that the commit does not describe, or "" if there is none.
    edits: str = ""


def code_version(command: Sequence[str]) -> CodeVersion:
    """Return the version of the current folder's code, and of the scripts that `command` names."""
    commit = _ask("rev-parse", "HEAD")
    changes = _ask("status", "--porcelain", "--untracked-files=no") if commit else None
    parts = [os.fsencode(_ask("diff", "--no-ext-diff", "HEAD") or "")] if changes else []
    for word in command:
        if word.endswith((".py", ".sh")) and os.path.isfile(word) and not _ask("ls-files", word):
            with contextlib.suppress(OSError), open(word, "rb") as file:
                parts.append(file.read())
    edits = f"{zlib.crc32(b''.join(parts)):08x}" if parts else ""
    return CodeVersion(commit, None if changes is None else bool(changes), edits)


def top_of(folder: str) -> str:
    """Return the top of the work tree that holds a folder, or "" if none does. Raises Refused."""
    if not shutil.which("git"):
        raise Refused("a snapshot of the code needs git, to follow .gitignore. Install it.")
    return _git(folder, "rev-parse", "--show-toplevel").rstrip("\n")


def project_files(root: str, holds_runs: Callable[[str], bool]) -> dict[str, bool]:
    """Return each file below `root` that git does not ignore, and whether git tracks it.

    Virtualenvs, bytecode and the folders for which `holds_runs` is true are left out.
    """
    skipped = {root: False}

    def is_skipped(folder: str) -> bool:
        if folder not in skipped:
            skipped[folder] = (
                is_skipped(os.path.dirname(folder))
                or holds_runs(folder)
                or os.path.exists(os.path.join(folder, "pyvenv.cfg"))
                or os.path.basename(folder) == "__pycache__"
            )
        return skipped[folder]

    def files_in(top: str, *, is_in_work_tree: bool = False) -> Iterator[tuple[str, bool]]:
        for name, is_tracked in _listing(top, is_in_work_tree=is_in_work_tree):
            path = os.path.normpath(os.path.join(top, name))
            if path == top or is_skipped(os.path.dirname(path)):
                continue
            if os.path.islink(path) or os.path.isfile(path):
                yield path.removeprefix(os.path.join(root, "")), is_tracked
            elif os.path.isdir(path):  # A submodule.
                yield from files_in(path)

    return dict(files_in(root, is_in_work_tree=bool(top_of(root))))


def _listing(top: str, *, is_in_work_tree: bool) -> list[tuple[str, bool]]:
    listing = ("ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
    if is_in_work_tree or os.path.exists(os.path.join(top, ".git")):
        lines = _git(top, *listing)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(empty, "init", "--bare")
            lines = _git(top, f"--git-dir={empty}", "--work-tree=.", *listing)
    return [(line[2:], line[0] != "?") for line in lines.split("\0") if line]


def _git(folder: str, *arguments: str) -> str:
    result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    if result.returncode and "ls-files" in arguments:
        problem = os.fsdecode(result.stderr).strip()
        raise Refused(f"git cannot list {folder} for a snapshot of the code: {problem}")
    return os.fsdecode(result.stdout)


def _ask(*arguments: str) -> str | None:
    """Return git's answer, or None if it has none soon."""
    try:
        command = ["git", "--no-optional-locks", *arguments]
        result = subprocess.run(command, capture_output=True, timeout=_VERSION_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(result.stdout).strip()
