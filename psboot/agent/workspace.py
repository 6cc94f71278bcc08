"""Creates and removes an agent's scratch and stage folders, saving what a trainer wrote there."""

import contextlib
import fcntl
import glob
import json
import os
import shutil
import tempfile
import zlib
from typing import NamedTuple

from psboot.spec.submission import Ownership, ownership, short_link_prefix

# Names in the stage folder: the finished copy, and the list of its files' sizes and mtimes.
STAGED_DATA, STAGED_LIST = "data", "files.json"


class Workspace(NamedTuple):
    """What the watchdog needs in order to clean up. Each field is one of its arguments."""

    marker: str
    scratch: str
    stage: str
    run_dir: str
    submission: str
    node: str

    @classmethod
    def choose(cls, run_dir: str, submission: str, node: str, stage_dir: str) -> "Workspace":
        prefix = f"psboot-{zlib.crc32(os.fsencode(f'{run_dir} {node}')):08x}-"
        marker, temp = os.urandom(8).hex(), tempfile.gettempdir()
        stage = os.path.join(stage_dir or temp, f"{prefix}{marker}-stage")
        return cls(marker, os.path.join(temp, prefix + marker), stage, run_dir, submission, node)

    def remove(self) -> list[str]:
        """Remove the folders, and return notes for the user. Blocks."""
        for link in glob.glob(f"{glob.escape(short_link_prefix(self.submission))}*"):
            with contextlib.suppress(OSError):
                if os.path.dirname(os.readlink(link)) == self.scratch:
                    os.unlink(link)
        shutil.rmtree(self.scratch, ignore_errors=True)
        return self._clear_stage(self.stage)

    def remove_abandoned(self) -> list[str]:
        """Remove folders that this run left when Slurm killed an agent along with its watchdog."""
        notes = []
        patterns = {
            glob.escape(path.rpartition(self.marker)[0]) for path in (self.scratch, self.stage)
        }
        for folder in (match for pattern in patterns for match in glob.glob(f"{pattern}*")):
            if self.marker not in folder and _is_abandoned(folder):
                notes += self._clear_stage(folder)
        return notes

    def _clear_stage(self, folder: str) -> list[str]:
        """Move the trainer's files to the run folder, and then remove the stage folder."""
        data = os.path.join(folder, STAGED_DATA)
        target = os.path.join(self.run_dir, "staged", f"{self.node}-{os.urandom(3).hex()}")
        try:
            trainer_files = _written_by_others(folder)
            if trainer_files and ownership(self.run_dir, self.submission) is not Ownership.OURS:
                raise FileNotFoundError("the run folder is gone")
            for path, name in trainer_files.items():
                os.makedirs(os.path.dirname(os.path.join(target, name)), exist_ok=True)
                shutil.move(path, os.path.join(target, name))
        except (OSError, ValueError) as error:
            return [f"what the trainer wrote in {data} stays there on {self.node}: {error}"]
        shutil.rmtree(folder, ignore_errors=True)
        note = f"what the trainer wrote in the staged copy on {self.node} is now in {target}"
        return [note] if trainer_files else []


def make_locked_folder(folder: str) -> None:
    """Make a private folder, and lock it for as long as this process lives."""
    os.makedirs(folder, mode=0o700)
    # On a file system without locks, _is_abandoned also fails to lock, and so keeps the folder.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)


def _is_abandoned(folder: str) -> bool:
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.fstat(handle).st_uid == os.geteuid()
        finally:
            os.close(handle)
    return False


def fingerprint(path: str) -> list[int]:
    stat = os.lstat(path)
    return [stat.st_size, stat.st_mtime_ns]


def _written_by_others(folder: str) -> dict[str, str]:
    """Map each new or changed path in a stage folder to the relative name to save it under."""
    data = os.path.join(folder, STAGED_DATA)
    if not os.path.isdir(data):
        return {}
    with open(os.path.join(folder, STAGED_LIST), "rb") as file:
        staged = json.load(file)
    siblings = set(os.listdir(folder)) - {STAGED_DATA, STAGED_LIST}
    changed = {
        os.path.join(folder, name): os.path.join("beside the copy", name) for name in siblings
    }
    for parent, folders, files in os.walk(data):
        links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
        for path in (os.path.join(parent, name) for name in (*files, *links)):
            if staged.get(name := os.path.relpath(path, data)) != fingerprint(path):
                changed[path] = name
    return changed
