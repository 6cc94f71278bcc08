"""Removes the files of a run that has ended, and nothing that others have put beside them."""

import logging
import math
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable

from psboot.backends.registry import find_running
from psboot.base import locks
from psboot.base.errors import Refused, SchedulerError, Unreachable
from psboot.base.waiting import wait_until
from psboot.launcher.control import waiters
from psboot.launcher.control.tracking import TrackedRun
from psboot.launcher.control.user_commands import is_end_command_due
from psboot.runs.folder import DamagedRunError, RunFolder

# A supervisor keeps the lock for a moment after it has recorded the run's end.
_LOCK_SECONDS = 5
_log = logging.getLogger("psboot")


def removable_bytes(folder: RunFolder) -> int:
    """Return the size of a run's files. Raises Refused or Unreachable if it must stay."""
    if os.path.islink(folder.path):
        raise Refused(
            f"{folder.path} is a link, and psboot follows none. Remove the link yourself, or name "
            f"the run as {os.path.realpath(folder.path)}."
        )
    folder.require_mine("remove")
    _require_ended(folder)
    if mount := _mount_inside(folder.path):
        raise Refused(f"{mount} is a mounted file system. Unmount it, and try again.")
    total, pending = 0, list(filter(os.path.lexists, folder.own_paths))
    while pending:
        path = pending.pop()
        facts = os.lstat(path)
        if facts.st_uid != os.geteuid():
            raise Refused(f"{path} is another user's. Move it out of {folder.name} first.")
        if not stat.S_ISDIR(facts.st_mode):
            total += facts.st_size
            continue
        entries = os.listdir(path)
        if "meta" in entries and _is_psboot_run(path):
            _require_ended(RunFolder(path))
        pending += (os.path.join(path, entry) for entry in entries)
    return total


def remove(folder: RunFolder) -> None:
    """Remove a run that `removable_bytes` has accepted, unless it has begun again."""
    if os.path.islink(folder.meta):
        _require_ended(folder)
        _remove_trees(folder.own_paths)
    else:
        _remove_under_lock(folder)
    if not folder.other_paths():
        os.rmdir(folder.path)


def _remove_under_lock(folder: RunFolder) -> None:
    with open(os.open(folder.lock, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644), "wb") as lock:
        if not wait_until(lambda: locks.try_lock(lock.fileno()), _LOCK_SECONDS, every=0.05):
            raise _still_live(folder, "its launcher is still there")
        _require_ended(folder, holds_lock=True)
        # `meta` goes last, so that a folder that is half removed is still a run to `psboot rm`.
        _remove_trees(path for path in folder.own_paths if path != folder.meta)
        in_meta = (os.path.join(folder.meta, entry) for entry in os.listdir(folder.meta))
        _remove_trees(path for path in in_meta if path != folder.lock)
        os.unlink(folder.lock)
    os.rmdir(folder.meta)


def _is_psboot_run(path: str) -> bool:
    return os.path.isfile(RunFolder(path).credentials)


def _require_ended(folder: RunFolder, *, holds_lock: bool = False) -> None:
    try:
        run = TrackedRun(folder, holds_lock=holds_lock)
    except DamagedRunError:
        try:
            if find_running(folder):
                raise _still_live(folder, "running") from None
        except SchedulerError as error:
            raise Unreachable(f"Slurm does not answer: {error}. Try again later.") from None
        return
    if run.no_answer:
        raise Unreachable(f"{folder.name} may still be live: {run.no_answer}. Try again later.")
    if run.view.live and not run.original:
        raise _still_live(folder, run.doubt or run.view.state)
    if run.original:
        return
    for waiter in waiters.waiting_for(folder):
        if TrackedRun(waiter.folder).view.live:
            raise Refused(
                f"{waiter.folder.name} is to start --after {folder.name}, and may need its files. "
                "Remove it once that run has started, or cancel that run first."
            )
    if is_end_command_due(run):  # The line may be copying the run's files.
        _log.warning("psboot: waiting for the --on_end of %s to finish", folder.name)
        wait_until(lambda: not is_end_command_due(run), math.inf, every=0.1)


def _still_live(folder: RunFolder, detail: str) -> Refused:
    return Refused(
        f"the run in {folder.path} is still live ({detail}). Stop it first, with "
        f"`psboot cancel {shlex.quote(folder.name)}`."
    )


def _mount_inside(path: str) -> str | None:
    """Return a mount point at or below a path. Comparing devices would miss a bind mount."""
    with open("/proc/self/mounts", "rb") as file:
        escaped = [line.split(b" ")[1] for line in file]
    points = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), p) for p in escaped)
    inside = os.path.join(os.path.realpath(path), "")
    return next((p for p in map(os.fsdecode, points) if f"{p}/".startswith(inside)), None)


def _remove_trees(paths: Iterable[str]) -> None:
    for path in filter(os.path.lexists, paths):
        if os.path.islink(path) or not os.path.isdir(path):
            os.unlink(path)
            continue
        for folder, _, _ in os.walk(path):  # Some trainers make their checkpoints read-only.
            if not os.access(folder, os.W_OK):
                os.chmod(folder, 0o700)
        shutil.rmtree(path)
