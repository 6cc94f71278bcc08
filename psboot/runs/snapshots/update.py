"""Updates the `--snapshot` copy of a live run, while none of its tasks is running.

`psboot restart` leaves the new code in `meta/`. The agents apply it once the old tasks have gone.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator

from psboot.base import codec, locks
from psboot.protocol.events import Note
from psboot.runs.folder import RunFolder, write_atomically
from psboot.runs.snapshots.copy import CodeFolder, Contents, with_parents
from psboot.runs.snapshots.links import TreeLinks
from psboot.runs.snapshots.neighbours import Neighbours, place_of_copy
from psboot.runs.snapshots.outputs import Outputs
from psboot.spec.settings import Settings

# The longest that one node may take to put new code in place.
_LOCK_SECONDS = 300


class PendingUpdate:
    """New code that waits for the next restart."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._files = os.path.join(folder.meta, "next_code")
        self._list = f"{self._files}.json"

    def exists(self) -> bool:
        # Listing the folder gets past NFS's cached answer for a single name.
        return os.path.basename(self._list) in os.listdir(self._folder.meta)

    def write(self, contents: Contents) -> None:
        with self._lock():
            self.discard()
            files = {name: os.path.join(self._files, name) for name in contents.files}
            for name, path in files.items():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copy2(contents.files[name], path)
            write_atomically(self._list, codec.encode(Contents(files, contents.links)))

    def apply(self, links: TreeLinks) -> list[str]:
        """Put the new code in place, unless another node has. Returns notes for the user."""
        if not self.exists():
            return []
        with self._lock():
            if not self.exists():
                return []
            with open(self._list, "rb") as file:
                contents: Contents = codec.decode(file.read(), Contents)
            links.make_room_for(contents.names)
            notes = CodeFolder(self._folder).update(contents)
            links.add()
            self.discard()
        return notes

    def discard(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._list)
        shutil.rmtree(self._files, ignore_errors=True)

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        path = f"{self._files}.lock"
        with open(path, "ab") as file, locks.exclusive(path, file.fileno(), _LOCK_SECONDS):
            yield


def update_copy(settings: Settings, *, is_first: bool, is_restart: bool = False) -> list[Note]:
    """Ready the copy for an attempt, on a node. Blocks, and returns notes for the user.

    The first node links the files that have appeared in the working tree since the submission.
    """
    folder = RunFolder(settings.run_dir)
    work_name = os.path.relpath(settings.work_dir, place_of_copy(folder))
    links = TreeLinks(folder, settings.snapshot_root, work_name)
    try:
        notes = PendingUpdate(folder).apply(links) if is_restart else []
        if is_first:
            links.add()
            Neighbours(folder, settings.snapshot_root).link(settings.snapshot_levels)
            Outputs(folder, settings.snapshot_root).remember_links()
    except OSError as error:
        return [
            Note(
                f"--snapshot could not update the code: {error}",
                is_warning=True,
                is_about_code=True,
            )
        ]
    return [Note(text, is_about_code=True) for text in notes]


def leave_copy(settings: Settings, *, may_go_on: bool) -> list[str]:
    """Deliver what the run has written, once all tasks of its job are gone. Returns warnings."""
    folder = RunFolder(settings.run_dir)
    try:
        warnings = list(Outputs(folder, settings.snapshot_root).deliver())
        neighbours = Neighbours(folder, settings.snapshot_root)
        if may_go_on:
            neighbours.link(settings.snapshot_levels)
        else:
            neighbours.unlink()
    except OSError as error:
        warnings = [f"the run's files stay in {folder.code}: {error}"]
    return [f"warning: {warning}" for warning in warnings]


def copy_of_folder(settings: Settings, path: str) -> str:
    """Return the copy of a folder of the working tree, or the folder itself if it has none."""
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(settings.snapshot_root))
    folder = RunFolder(settings.run_dir)
    if name in with_parents(CodeFolder(folder).manifest):
        return os.path.normpath(os.path.join(place_of_copy(folder), name))
    return path
