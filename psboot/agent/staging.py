"""Copies the `--stage` paths to node-local disk."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from psboot.agent.workspace import STAGED_DATA, STAGED_LIST, fingerprint, make_locked_folder
from psboot.base.errors import Refused
from psboot.base.text import counted, listed, size
from psboot.plan.command import staged_name

_CHUNK = 4 * 1024 * 1024


class Stager:
    """Copies into `folder/data`, which appears only once it is complete."""

    def __init__(self, sources: Sequence[str], folder: str) -> None:
        self.destination = os.path.join(folder, STAGED_DATA)
        self.cancelled = threading.Event()
        self._sources = sources
        self._folder = folder
        self._left_out: list[str] = []

    @property
    def notes(self) -> list[str]:
        left_out = sorted(self._left_out)
        note = f"--stage left out {counted(len(left_out), 'path')}: {listed(left_out, 4)}"
        return [note] if left_out else []

    def copy(self, progress: Callable[[int, int], object]) -> int:
        """Copy everything and return its size. Blocks. Raises Refused."""
        try:
            return self._copy(progress)
        except OSError as error:
            raise Refused(f"cannot stage to {self._folder}: {error}. See --stage_dir.") from None

    def _copy(self, progress: Callable[[int, int], object]) -> int:
        make_locked_folder(self._folder)
        partial = os.path.join(self._folder, "partial")
        entries = [
            entry
            for source in self._sources
            for entry in _walk(source, os.path.join(partial, staged_name(source)), self._left_out)
        ]
        total = sum(length or 0 for _, _, length in entries)
        if total > (free := shutil.disk_usage(self._folder).free):
            raise Refused(
                f"--stage needs {size(total)}, but {os.path.dirname(self._folder)} has only "
                f"{size(free)} of free space. Choose a larger disk with --stage_dir."
            )
        os.mkdir(partial)
        started = due = time.monotonic()
        done = 0
        for source, target, length in entries:
            for copied in _copy_entry(source, target, is_folder=length is None):
                if self.cancelled.is_set():
                    return done
                done += copied
                if (now := time.monotonic()) >= due:
                    due = now + max(0.5, (now - started) / 20)
                    progress(done, total)
        written = {os.path.relpath(path, partial): fingerprint(path) for _, path, _ in entries}
        with open(os.path.join(self._folder, STAGED_LIST), "w", encoding="ascii") as file:
            json.dump(written, file)
        os.rename(partial, self.destination)
        return total


def _walk(source: str, target: str, left_out: list[str]) -> Iterator[tuple[str, str, int | None]]:
    """Yield source, target and size (None for a folder). Links are followed to their data."""
    if os.path.isdir(source):
        yield source, target, None
        for name in os.listdir(source):
            path = os.path.join(source, name)
            links_to_ancestor = os.path.islink(path) and f"{os.path.realpath(source)}/".startswith(
                f"{os.path.realpath(path)}/"
            )
            if links_to_ancestor:
                left_out.append(f"{path} (a link to a folder above it)")
            elif os.path.isdir(path) or os.path.isfile(path):
                yield from _walk(path, os.path.join(target, name), left_out)
            else:
                what = "neither file nor folder" if os.path.exists(path) else "a broken link"
                left_out.append(f"{path} ({what})")
    else:
        yield source, target, os.path.getsize(source)


def _copy_entry(source: str, target: str, *, is_folder: bool) -> Iterator[int]:
    if is_folder:
        os.mkdir(target)
        return
    with open(source, "rb") as reader, open(target, "wb") as writer:
        while chunk := reader.read(_CHUNK):
            yield writer.write(chunk)
    shutil.copystat(source, target)
