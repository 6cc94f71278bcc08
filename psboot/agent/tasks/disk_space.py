"""Watches the disk that a trainer saves to, and finds out whether a full one has made it fail."""

import asyncio
import errno
import os
import tempfile
import time
from collections.abc import Callable

from psboot.agent.checkpoint_search import latest_saving
from psboot.base.threads import in_thread
from psboot.plan.checkpoint_names import before_wildcards
from psboot.plan.checkpoints import checkpoint_pattern
from psboot.plan.tasks import Context, Task
from psboot.protocol.messages import DiskSpace
from psboot.spec.settings import Settings

_FEW_SAVES, _FULL_BYTES = 3, 1024 * 1024
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 2, 60
_PROBE_BYTES = 64 * 1024


async def watch_saves(
    settings: Settings,
    context: Context,
    send: Callable[[DiskSpace], object],
    is_saving: Callable[[], object],
) -> None:
    """Report when the disk gets short of space, and call back when a save has been written to."""
    task, began = context.task, time.monotonic()
    longest_pause = min(_MAX_PAUSE_SECONDS, (settings.hang_timeout or float("inf")) / 3)
    written, save_size, was_short = None, 0, None

    def look() -> tuple[str, int, int, int]:
        folder = _save_folder(settings, task)
        disk = os.statvfs(folder)
        free = disk.f_bavail * disk.f_frsize if disk.f_blocks else 2**62
        return folder, free, *latest_saving(settings, task)

    while True:
        age = time.monotonic() - began
        await asyncio.sleep(max(_MIN_PAUSE_SECONDS, min(age / 20, longest_pause)))
        try:
            folder, free, latest, size = await in_thread(look)
        except OSError:
            continue
        if written not in (None, latest):
            is_saving()
        written, save_size = latest, max(save_size, size)
        # A trainer that removes old saves frees one now and then, which must not end the alert.
        needed = (_FEW_SAVES + 2 * bool(was_short)) * save_size
        if was_short != (was_short := free < max(needed, _FULL_BYTES)):
            send(DiskSpace(task.name, context.attempt, was_short, folder, free, save_size))


def full_disk(settings: Settings, task: Task) -> str:
    """Describe a full disk or quota among those that a task writes to, or return "". Blocks."""
    disks = set()
    for folder in (
        _save_folder(settings, task),
        settings.run_dir,
        settings.work_dir,
        tempfile.gettempdir(),
    ):
        try:
            if (disk := os.stat(folder).st_dev) in disks:
                continue
            disks.add(disk)
            # Only a write shows a quota, and on NFS only once it is flushed.
            with tempfile.TemporaryFile(dir=folder, prefix=".psboot-") as probe:
                probe.write(bytes(_PROBE_BYTES))
                probe.flush()
                os.fdatasync(probe.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                state = "full" if error.errno == errno.ENOSPC else "over quota"
                return f"the disk of {folder} is {state}"
    return ""


def _save_folder(settings: Settings, task: Task) -> str:
    """Return the deepest folder that exists on the way to the checkpoints."""
    folder = os.path.dirname(before_wildcards(checkpoint_pattern(settings, task)))
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder
