"""Updates the `--snapshot` copy in `code/`, without touching files that the trainer wrote there."""

import contextlib
import json
import os
import shutil
from collections.abc import Mapping

from psboot.base.text import listed
from psboot.runs.folder import RunFolder, write_atomically


class CodeFolder:
    """The `code/` folder, with a manifest of the files that psboot copied and their digests.

    If the folder has no manifest, files older than `copied_at` count as copied by psboot.
    """

    def __init__(self, folder: RunFolder, copied_at: float = 0) -> None:
        self._folder = folder
        self._copied_at = 0.0
        self._manifest: dict[str, str] = {}
        try:
            with open(folder.snapshot_list, "rb") as file:
                self._manifest = dict(json.load(file))
        except (FileNotFoundError, ValueError, TypeError):
            self._copied_at = copied_at

    def update(self, files: Mapping[str, str], links: Mapping[str, str]) -> list[str]:
        """Copy `files` and create `links`, both keyed by name in `code/`. Returns user notes."""
        kept = []
        try:
            for name in self._manifest.keys() - files.keys() - links.keys():
                self._remove(name)
            for name, source in (*files.items(), *links.items()):
                if not self._put(name, source, is_link=name in links):
                    kept.append(name)
        finally:
            write_atomically(self._folder.snapshot_list, json.dumps(self._manifest).encode())
        note = (
            f"--snapshot keeps the run's own {listed(kept, 4)} in {self._folder.code}, not the "
            "working tree's. To take yours, move the run's away"
        )
        return [note] if kept else []

    def _put(self, name: str, source: str, *, is_link: bool) -> bool:
        """Update one file or link. Returns False if a file of the trainer's is in the way."""
        target = os.path.join(self._folder.code, name)
        wanted, existing = f"-> {source}" if is_link else _digest(source), _digest(target)
        if wanted == self._manifest.get(name) and existing is not None:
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
            (os.symlink if is_link else shutil.copy2)(source, partial)
            os.replace(partial, target)
        self._manifest[name] = wanted or ""
        return True

    def _may_replace(self, name: str, target: str, existing: str | None) -> bool:
        if existing is None or existing == self._manifest.get(name):
            return True
        return existing != "other" and os.lstat(target).st_mtime < self._copied_at

    def _remove(self, name: str) -> None:
        target = os.path.join(self._folder.code, name)
        if self._manifest.pop(name) == _digest(target) and self._is_inside(target):
            os.unlink(target)
            with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
                while (target := os.path.dirname(target)) != self._folder.code:
                    os.rmdir(target)

    def _is_inside(self, target: str) -> bool:
        """Tell whether the path stays in `code/`, with no symlink among its folders."""
        parent = os.path.relpath(os.path.dirname(target), self._folder.code)
        direct = os.path.normpath(os.path.join(os.path.realpath(self._folder.code), parent))
        return os.path.realpath(os.path.dirname(target)) == direct


def _digest(path: str) -> str | None:
    """Return a string that identifies a file's content or a link's target, or None if absent."""
    if os.path.islink(path):
        return f"-> {os.readlink(path)}"
    if not os.path.isfile(path):
        return "other" if os.path.exists(path) else None
    import hashlib  # Imported late, because it loads OpenSSL.

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1024 * 1024):
            digest.update(chunk)
    return digest.hexdigest() + ("x" if os.access(path, os.X_OK) else "")
