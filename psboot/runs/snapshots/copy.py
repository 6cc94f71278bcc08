"""Updates the `--snapshot` copy in `code/`, without touching files that the trainer wrote there."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable

from msgspec import Struct

from psboot.base.digests import LINK, digest_of
from psboot.base.text import listed
from psboot.runs.folder import RunFolder, write_atomically


class Contents(Struct):
    """What belongs in `code/`, by name: the path of each file's source, and each link's target."""

    files: dict[str, str] = {}
    links: dict[str, str] = {}

    @property
    def names(self) -> list[str]:
        return [*self.files, *self.links]


def with_parents(names: Iterable[str]) -> set[str]:
    """Return relative paths together with all folders above them, up to "."."""
    found = {"."}
    for name in names:
        while name and name not in found:
            found.add(name)
            name = os.path.dirname(name)  # noqa: PLW2901
    return found


class CodeFolder:
    """The `code/` folder, with a manifest of the files that psboot copied and their digests.

    If the folder has no manifest, files older than `copied_at` count as copied by psboot.
    """

    def __init__(self, folder: RunFolder, copied_at: float = 0) -> None:
        self._folder = folder
        self._copied_at = 0.0
        self.manifest: dict[str, str] = {}
        try:
            with open(folder.snapshot_list, "rb") as file:
                self.manifest = dict(json.load(file))
        except (FileNotFoundError, ValueError, TypeError):
            self._copied_at = copied_at

    def digests(self) -> dict[str, str]:
        """Return the digest that each file had when psboot copied it."""
        if not self._copied_at:
            return self.manifest
        code = self._folder.code
        paths = (os.path.join(top, name) for top, _, names in os.walk(code) for name in names)
        return {
            os.path.relpath(path, code): digest_of(path) or ""
            for path in paths
            if os.lstat(path).st_mtime < self._copied_at
        }

    def contents(self) -> tuple[Contents, list[str]]:
        """Return the files that are still as psboot copied them, and the names of the others."""
        contents, changed = Contents(), []
        for name, digest in sorted(self.digests().items()):
            path = os.path.join(self._folder.code, name)
            if digest.startswith(LINK):
                contents.links[name] = digest.removeprefix(LINK)
            elif digest == digest_of(path):
                contents.files[name] = path
            else:
                changed.append(name)
        return contents, changed

    def changed(self) -> list[str]:
        """Return the copied files that have other content now."""
        names = self.contents()[1]
        return [name for name in names if os.path.isfile(os.path.join(self._folder.code, name))]

    def update(self, contents: Contents) -> list[str]:
        """Make the folder hold `contents`, and return notes for the user."""
        kept, files, links = [], contents.files, contents.links
        try:
            for name in self.manifest.keys() - files.keys() - links.keys():
                self._remove(name)
            for name, source in (*files.items(), *links.items()):
                if not self._put(name, source, is_link=name in links):
                    kept.append(name)
        finally:
            write_atomically(self._folder.snapshot_list, json.dumps(self.manifest).encode())
        note = (
            f"--snapshot keeps the run's own {listed(kept, 4)} in {self._folder.code}, not the "
            "working tree's. To take yours, move the run's away"
        )
        return [note] if kept else []

    def _put(self, name: str, source: str, *, is_link: bool) -> bool:
        """Update one file or link. Returns False if a file of the trainer's is in the way."""
        target = os.path.join(self._folder.code, name)
        wanted, existing = LINK + source if is_link else digest_of(source), digest_of(target)
        if wanted == self.manifest.get(name) and existing is not None:
            return True
        if not self._is_inside(target) or not self._may_replace(name, target, existing):
            # Even if it equals the working tree's file, the trainer's stays out of the manifest.
            return existing == wanted
        if existing != wanted:
            try:
                os.makedirs(os.path.dirname(target), exist_ok=True)
            except (FileExistsError, NotADirectoryError):
                return False
            partial = f"{target}.{os.urandom(4).hex()}"
            try:
                (os.symlink if is_link else shutil.copy2)(source, partial)
                os.replace(partial, target)
            finally:
                if os.path.lexists(partial):
                    os.unlink(partial)
        self.manifest[name] = wanted or ""
        return True

    def _may_replace(self, name: str, target: str, existing: str | None) -> bool:
        if existing is None or existing == self.manifest.get(name):
            return True
        return existing != "other" and os.lstat(target).st_mtime < self._copied_at

    def _remove(self, name: str) -> None:
        target = os.path.join(self._folder.code, name)
        if self.manifest.pop(name) == digest_of(target) and self._is_inside(target):
            os.unlink(target)
            with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
                while (target := os.path.dirname(target)) != self._folder.code:
                    os.rmdir(target)

    def _is_inside(self, target: str) -> bool:
        """Tell whether the path stays in `code/`, with no symlink among its folders."""
        parent = os.path.relpath(os.path.dirname(target), self._folder.code)
        direct = os.path.normpath(os.path.join(os.path.realpath(self._folder.code), parent))
        return os.path.realpath(os.path.dirname(target)) == direct
