"""`--snapshot`: lists the working tree's files, and points the run's paths at their copy."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.linked_paths import current_folder, through_user_links
from psboot.runs.folder import RunFolder
from psboot.runs.snapshot_copy import CodeFolder
from psboot.spec.settings import Settings


class Snapshot:
    """The files to copy: the git work tree that contains `origin`, or else `origin` alone."""

    def __init__(self, folder: RunFolder, origin: str = ".") -> None:
        if not shutil.which("git"):
            raise Refused("--snapshot needs git, to follow .gitignore. Install it, or go without.")
        self._folder = folder
        if not os.path.isdir(origin):
            raise Refused(f"{origin}, which --snapshot copies, is gone. Put it back first.")
        self._origin = os.path.realpath(origin)
        self._root = _git(origin, "rev-parse", "--show-toplevel").rstrip("\n") or self._origin
        self._files = list(self._list_files(self._root))
        self._copied = set(self._files)
        for path in self._files:
            while (path := os.path.dirname(path)) not in self._copied and path != "/":
                self._copied.add(path)
        self._copied.add(self._origin)

    def applied_to(self, settings: Settings) -> Settings:
        """Return settings that run from the copy."""
        return replace(
            settings,
            work_dir=self._path_in_copy(os.getcwd()),
            command=self._redirect_command(settings.command),
            ps_command=self._redirect_command(settings.ps_command),
            sidecar=tuple(
                replace(s, command=self._redirect_command(s.command)) for s in settings.sidecar
            ),
            trainer_flags=tuple(map(self._redirect, settings.trainer_flags)),
            env=tuple(
                (name, ":".join(map(self._redirect, text.split(":"))))
                for name, text in settings.env
            ),
            checkpoint=self._redirect_checkpoint(settings),
        )

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the environment with PYTHONPATH pointing into the copy."""
        if not environ.get("PYTHONPATH"):
            return dict(environ)
        return {
            **environ,
            "PYTHONPATH": ":".join(map(self._redirect, environ["PYTHONPATH"].split(":"))),
        }

    def copy(self, copied_at: float) -> list[str]:
        """Update the copy, and return notes for the user. `copied_at` is the last copy's time."""
        files, links = {}, {}
        for source in self._files:
            name = os.path.relpath(source, self._root)
            if not os.path.islink(source):
                files[name] = source
            elif (real := os.path.realpath(source)) in self._copied and self._is_under_root(real):
                links[name] = os.path.relpath(real, os.path.dirname(source))
            else:
                links[name] = through_user_links(real)
        notes = CodeFolder(self._folder, copied_at).update(files, links)
        os.makedirs(self._path_in_copy(self._origin), exist_ok=True)
        return notes

    def _redirect_command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """Redirect the paths in a command. A bare program name is left for PATH to resolve."""
        return tuple(
            self._redirect(word) if index or "/" in word else word
            for index, word in enumerate(words)
        )

    def _redirect_checkpoint(self, settings: Settings) -> str:
        """Redirect the --checkpoint glob like the trainer argument that names its folder."""
        if not settings.checkpoint:
            return ""
        pattern = os.path.normpath(settings.checkpoint)
        for word in (
            *settings.command,
            *settings.trainer_flags,
            *(text for _, text in settings.env),
        ):
            folder = word.partition("=")[2] if word.startswith("-") else word
            if folder and f"{pattern}/".startswith(f"{os.path.normpath(folder)}/"):
                return os.path.normpath(self._redirect(folder)) + pattern.removeprefix(
                    os.path.normpath(folder)
                )
        return settings.checkpoint

    def _is_under_root(self, path: str) -> bool:
        return os.path.commonpath([path, self._root]) == self._root

    def _path_in_copy(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._folder.code, os.path.relpath(path, self._root)))

    def _redirect(self, word: str) -> str:
        """Point a path argument into the copy if it was copied, and otherwise at the original."""
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        path = os.path.abspath(value)
        if not value or not os.path.exists(path):
            return word
        here = current_folder()
        if os.path.commonpath([path, here]) == here:  # git lists it with symlinks resolved.
            path = os.path.normpath(os.path.join(os.getcwd(), os.path.relpath(path, here)))
        is_copied = path in self._copied and self._is_under_root(path)
        if os.path.isabs(value):
            return flag + equals + self._path_in_copy(path) if is_copied else word
        return word if is_copied else flag + equals + through_user_links(path)

    def _list_files(self, root: str) -> Iterator[str]:
        """Yield the files under `root` that git does not ignore, including those of submodules."""
        listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
        if os.path.exists(os.path.join(root, ".git")):
            names = _git(root, *listing)
        else:
            with tempfile.TemporaryDirectory() as empty:
                _git(empty, "init", "--bare")
                names = _git(root, f"--git-dir={empty}", "--work-tree=.", *listing)
        skipped: dict[str, bool] = {root: False}
        for name in filter(None, dict.fromkeys(names.split("\0"))):
            path = os.path.normpath(os.path.join(root, name))
            if self._is_skipped(os.path.dirname(path), skipped):
                continue
            if os.path.islink(path) or os.path.isfile(path):
                yield path
            elif os.path.isdir(path):  # A submodule.
                yield from self._list_files(path)

    def _is_skipped(self, folder: str, cache: dict[str, bool]) -> bool:
        """Tell whether a folder holds runs, a virtualenv or bytecode, which are never copied."""
        if folder not in cache:
            cache[folder] = (
                self._is_skipped(os.path.dirname(folder), cache)
                or folder == os.path.realpath(os.path.dirname(self._folder.path))
                or RunFolder(folder).exists()
                or os.path.exists(os.path.join(folder, "pyvenv.cfg"))
                or os.path.basename(folder) == "__pycache__"
            )
        return cache[folder]


def _git(folder: str, *arguments: str) -> str:
    result = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, check=False)
    if result.returncode and "ls-files" in arguments:
        raise Refused(f"--snapshot: git cannot list {folder}: {os.fsdecode(result.stderr).strip()}")
    return os.fsdecode(result.stdout)
