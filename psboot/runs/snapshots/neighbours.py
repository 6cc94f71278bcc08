"""Gives a `--snapshot` copy the neighbours of the tree that it copies, such as `../data`.

The kernel takes `..` from where a folder really lies. So the copy of `/home/me/project` moves to
`neighbours/home/me/project` in the run folder, beside links to the real neighbours, and `code`
becomes a link to it.
"""

import contextlib
import os
from collections.abc import Iterator

from psboot.runs.folder import RunFolder


def place_of_copy(folder: RunFolder) -> str:
    """Return the folder that holds the copy now."""
    if os.path.islink(folder.code):
        return os.path.normpath(os.path.join(folder.path, os.readlink(folder.code)))
    return folder.code


def place_among_neighbours(folder: RunFolder, real_root: str) -> str:
    return folder.neighbours + real_root


def move_copy(folder: RunFolder, place: str) -> None:
    """Move the copy, with all that the run has saved in it, unless it is at `place` already."""
    old_place = place_of_copy(folder)
    if old_place == place:
        return
    if os.path.islink(folder.code):
        os.unlink(folder.code)
        with contextlib.suppress(FileNotFoundError):
            os.renames(old_place, folder.code)
    if place != folder.code:
        os.makedirs(folder.code, exist_ok=True)
        os.renames(folder.code, place)
        os.symlink(os.path.relpath(place, folder.path), folder.code)


class Neighbours:
    """What lies beside the copy and the folders above it. Names are such as `../data`."""

    def __init__(self, folder: RunFolder, root: str) -> None:
        self._copy, self._root = place_of_copy(folder), root
        is_moved = self._copy != folder.code
        self._path = os.path.relpath(self._copy, folder.neighbours).split("/") if is_moved else []

    def names(self) -> list[str]:
        """Return the links beside the copy, and whatever the run has made there."""
        return list(self._names_beside(self._copy, len(self._path)))

    def link(self, levels: int) -> None:
        """Link the real neighbours, up to `levels` folders above the tree."""
        for name in self._names_beside(self._root, levels):
            with contextlib.suppress(FileExistsError):
                os.symlink(os.path.join(self._root, name), os.path.join(self._copy, name))

    def unlink(self) -> None:
        """Remove the links, so that a search of the run folder does not wander off."""
        for name in self.names():
            path = os.path.join(self._copy, name)
            if os.path.islink(path) and os.readlink(path) == os.path.join(self._root, name):
                os.unlink(path)

    def _names_beside(self, top: str, levels: int) -> Iterator[str]:
        for level, on_the_way in enumerate(self._path[::-1][:levels], start=1):
            up = "/".join([".."] * level)
            with contextlib.suppress(OSError):  # A folder such as /home may not be readable.
                entries = set(os.listdir(os.path.join(top, up))) - {on_the_way, ".git"}
                yield from (f"{up}/{entry}" for entry in sorted(entries))
