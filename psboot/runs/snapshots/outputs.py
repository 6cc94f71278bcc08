"""Deals with what a run has written in its `--snapshot` copy.

What belongs in the working tree is moved there when a job ends. The rest is named to the user.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Iterator

from psboot.base.text import listed
from psboot.runs.folder import RunFolder, write_atomically
from psboot.runs.snapshots.copy import CodeFolder, with_parents
from psboot.runs.snapshots.neighbours import Neighbours


class Outputs:
    """A copy's entries that psboot did not put there. Names are relative to the tree's `root`."""

    def __init__(self, folder: RunFolder, root: str) -> None:
        self._folder, self._root = folder, root

    def remember_links(self) -> None:
        """Note how each linked file is now, to tell later whether the user has changed it."""
        stamps = self._read_stamps()
        for name in self._entries():
            if self._is_link_to(name, name) and (stamp := self._stamp(name)):
                stamps[name] = stamp
        if stamps:
            write_atomically(self._folder.linked_files, json.dumps(stamps).encode())

    def deliver(self) -> Iterator[str]:
        """Move replaced files and new neighbours to their real places. Yields each problem."""
        stamps, names = self._read_stamps(), list(self._entries())
        for name in names:
            try:
                if name in stamps and _is_real_file(self._in_copy(name)):
                    if stamps[name] != self._stamp(name):
                        yield f"{self._in_tree(name)} has changed meanwhile, so it was not replaced"
                        continue
                    self._replace(name, [other for other in names if self._is_link_to(other, name)])
                elif name.startswith("../") and not os.path.islink(self._in_copy(name)):
                    _merge(self._in_copy(name), self._in_tree(name))
            except OSError as error:
                yield f"{name} could not be moved to {self._in_tree(name)}: {error.strerror}"
        self.remember_links()

    def only_in_copy(self) -> list[str]:
        """Return the files and folders that the run has made or changed, and that are nowhere else."""
        own = (name for name in self._entries() if _holds_a_file(self._in_copy(name)))
        return sorted([*own, *CodeFolder(self._folder).changed()])

    def _replace(self, name: str, backups: list[str]) -> None:
        """Put the run's file in place of the original. `backups` are new names of the old link."""
        for backup in backups:
            os.unlink(self._in_copy(backup))
            shutil.copy2(self._in_tree(name), self._in_copy(backup))
        _move(self._in_copy(name), self._in_tree(name))
        os.symlink(self._in_tree(name), self._in_copy(name))

    def _entries(self) -> Iterator[str]:
        """Yield what was not copied, without looking into a folder that the run has made."""
        copied = with_parents(CodeFolder(self._folder).manifest)
        pending = [""]
        while pending:
            folder = pending.pop()
            with contextlib.suppress(OSError), os.scandir(self._in_copy(folder)) as entries:
                for entry in entries:
                    name = os.path.join(folder, entry.name)
                    if name not in copied and entry.name != "__pycache__":
                        yield name
                    elif name in copied and entry.is_dir(follow_symlinks=False):
                        pending.append(name)
        yield from Neighbours(self._folder, self._root).names()

    def _is_link_to(self, name: str, original: str) -> bool:
        path = self._in_copy(name)
        return os.path.islink(path) and os.readlink(path) == self._in_tree(original)

    def _stamp(self, name: str) -> list[int] | None:
        """Return what changes when an original file does, or None if it is no file."""
        with contextlib.suppress(OSError):
            if stat.S_ISREG((facts := os.stat(self._in_tree(name))).st_mode):
                return [facts.st_size, facts.st_mtime_ns]
        return None

    def _read_stamps(self) -> dict[str, list[int]]:
        with (
            contextlib.suppress(OSError, ValueError),
            open(self._folder.linked_files, "rb") as file,
        ):
            return dict(json.load(file))
        return {}

    def _in_copy(self, name: str) -> str:
        return os.path.join(self._folder.code, name)

    def _in_tree(self, name: str) -> str:
        return os.path.join(self._root, name)


def _is_real_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _holds_a_file(path: str) -> bool:
    if os.path.islink(path):
        return False
    inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
    return os.path.isfile(path) or any(map(_is_real_file, inside))


def _merge(source: str, target: str) -> None:
    """Move a file or folder to `target`, but for the files that are there already."""
    if not os.path.lexists(target):
        _move(source, target)
    elif os.path.isdir(target) and os.path.isdir(source) and not os.path.islink(source):
        for entry in os.listdir(source):
            _merge(os.path.join(source, entry), os.path.join(target, entry))
        if not os.listdir(source):
            os.rmdir(source)


def _move(source: str, target: str) -> None:
    """Move so that `target` is never seen half written, even from another file system."""
    partial = f"{target}.{os.urandom(4).hex()}"
    try:
        shutil.move(source, partial)
    except OSError:
        if _is_real_file(partial) and os.path.exists(source):
            os.unlink(partial)
        raise
    os.replace(partial, target)


def only_in_copy_line(folder: RunFolder) -> str | None:
    """Return a sentence that names what exists only in a run's copy, if anything does."""
    with contextlib.suppress(OSError):
        if os.path.exists(folder.snapshot_list) and (names := Outputs(folder, "").only_in_copy()):
            return f"only {folder.code} holds what the run wrote to {listed(names, 8)}"
    return None
