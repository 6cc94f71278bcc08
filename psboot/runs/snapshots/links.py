"""The links from a `--snapshot` copy to whatever was not copied, such as data and virtualenvs."""

import contextlib
import os
from collections.abc import Callable, Iterable

from psboot.runs.folder import RunFolder
from psboot.runs.snapshots.copy import CodeFolder, with_parents

_NEVER_LINKED = {".git", "__pycache__"}
# The parts of a run folder that a later run may read. A link to its `code/` would make a loop.
_RUN_OUTPUTS = ("train", "trials")


def is_python_code(path: str) -> bool:
    return path.endswith(".py") or os.path.isfile(os.path.join(path, "__init__.py"))


class TreeLinks:
    """The links `code/NAME -> root/NAME`. Names are relative to both, and "." is the top."""

    def __init__(self, folder: RunFolder, root: str, work_name: str = ".") -> None:
        self._folder, self._root = folder, root
        self._work_name = work_name
        self._base_folder = os.path.realpath(os.path.dirname(folder.path))

    def is_link(self, name: str) -> bool:
        path = self._in_copy(name)
        return os.path.islink(path) and os.readlink(path) == self._in_tree(name)

    def leads_to_runs(self, path: str) -> bool:
        """Tell whether a path is the base folder or above it, so that a link to it makes a loop."""
        return _is_within(self._base_folder, os.path.realpath(path))

    def add(
        self, is_left_out: Callable[[str, str], bool] = lambda _, path: is_python_code(path)
    ) -> None:
        """Link what the copy lacks. By default new Python code is left out: it could be imported."""
        copied = with_parents(CodeFolder(self._folder).manifest)
        working_folders = with_parents([self._work_name])
        pending = ["."]
        while pending:
            folder = pending.pop()
            present = self._entries(self._in_copy(folder), folder)
            unlinked = {name for name in present - copied if not self.is_link(name)}
            # The working tree's checkpoints must not get in among those that the run has saved.
            is_closed = unlinked and not (
                folder in working_folders or self.leads_to_runs(self._in_tree(folder))
            )
            for name in self._entries(self._in_tree(folder), folder) | (present & copied):
                source, target = self._in_tree(name), self._in_copy(name)
                if name in copied or name in working_folders:
                    pending += [name] if _is_real_folder(target) else []
                elif os.path.islink(target):
                    continue
                elif self._is_run(source):
                    self._link_run(name)
                elif os.path.isdir(source) and self.leads_to_runs(source):
                    pending += [name] if self._make_folder(name) else []
                elif not (is_closed or is_left_out(name, source)):
                    self._link(name)

    def make_room_for(self, names: Iterable[str]) -> None:
        """Remove the links that are in the way of files about to be copied."""
        for name in sorted(with_parents(names), key=len):
            if self.is_link(name):
                os.unlink(self._in_copy(name))

    def remove(self) -> None:
        """Remove all links, and the folders that held nothing else."""
        for folder, folders, files in os.walk(self._folder.code, topdown=False):
            for entry in (*folders, *files):
                path = os.path.join(folder, entry)
                name = os.path.relpath(path, self._folder.code)
                if self.is_link(name):
                    os.unlink(path)
                elif entry in folders and self._holds_run_links(name):
                    with contextlib.suppress(OSError):
                        os.rmdir(path)

    def _is_run(self, path: str) -> bool:
        return os.path.isdir(os.path.join(path, "meta")) and (
            RunFolder(path).exists() or os.path.samefile(path, self._folder.path)
        )

    def _make_folder(self, name: str) -> bool:
        """Make a real folder in place of a link. Returns False if there can be none."""
        source = self._in_tree(name)
        if _is_within(os.path.realpath(os.path.dirname(source)), os.path.realpath(source)):
            return False  # It is a symlink to a folder above itself.
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._in_copy(name))
        return _is_real_folder(self._in_copy(name))

    def _holds_run_links(self, name: str) -> bool:
        source = self._in_tree(name)
        return self.leads_to_runs(source) or self.leads_to_runs(os.path.dirname(source))

    def _link_run(self, name: str) -> None:
        for output in (os.path.join(name, part) for part in _RUN_OUTPUTS):
            if os.path.isdir(self._in_tree(output)) and self._make_folder(name):
                self._link(output)

    def _link(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.symlink(self._in_tree(name), self._in_copy(name))

    def _entries(self, path: str, folder: str) -> set[str]:
        try:
            entries = set(os.listdir(path)) - _NEVER_LINKED
        except OSError:  # The working tree may have been moved or removed.
            return set()
        return {os.path.normpath(os.path.join(folder, entry)) for entry in entries}

    def _in_copy(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._folder.code, name))

    def _in_tree(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._root, name))


def _is_within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
