"""Claiming a run folder, recording the submission, and handing a detached run to Slurm."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from psboot.base import laptop, locks
from psboot.base.errors import Refused
from psboot.launcher.control import waiters
from psboot.launcher.control.surroundings import fence
from psboot.launcher.control.tracking import TrackedRun, lifecycle_of
from psboot.launcher.submitting.continuing import check_can_continue, still_live
from psboot.launcher.submitting.prepare import PreparedRun
from psboot.launcher.supervising.job_log import JobLog
from psboot.lifecycle.actions import Actor, Purpose
from psboot.lifecycle.conclusion import Ending
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.snapshots.neighbours import Neighbours, move_copy
from psboot.runs.snapshots.snapshot import has_snapshot
from psboot.runs.snapshots.update import PendingUpdate
from psboot.transport import credentials

# How long a launcher on another host may take to copy the code and record its submission.
_OTHER_LAUNCHER_SECONDS = 60


class Submission(Struct, frozen=True):
    """A recorded submission. If it is attached, the holder of `lock` must still start it."""

    # Pinned, so that its paths never lead into a later folder of the same name.
    folder: RunFolder
    # The run's lock, which keeps other launchers out until it is closed.
    lock: BinaryIO
    job_id: str | None


def submit(
    prepared: PreparedRun,
    say: Callable[[str], object],
    start_launcher: Callable[[BinaryIO], events.Process],
) -> Submission:
    """Submit a run. Raises Refused, after removing the folder if it was new, or Unreachable.

    `start_launcher` is called with the lock just before the run is recorded. It returns the process that
    is recorded as the run's launcher.
    """
    settings = prepared.settings
    folder = RunFolder(settings.run_dir)
    is_new, created_here = not os.path.lexists(folder.path), False
    with contextlib.ExitStack() as on_error:
        try:
            folder.create()
            lock = on_error.enter_context(open(folder.lock, "ab"))
            if not locks.try_lock(lock.fileno()):
                raise still_live(settings)
            with locks.exclusive(folder.lock, lock.fileno(), _OTHER_LAUNCHER_SECONDS):
                # Another launcher may have used the folder since `is_new` was computed.
                created_here = is_new and not folder.exists()
                earlier_run = check_can_continue(settings, holds_lock=True)
                _fence(earlier_run, say)
                for note in _prepare_work_dir(prepared, earlier_run):
                    say(note)
                log = _record(prepared, folder.pinned(), start_launcher(lock))
            job_id = _submit_detached(prepared, log, say) if settings.detach else None
        except (OSError, Refused, KeyboardInterrupt) as error:
            # Keep the folder if Ctrl-C came after the run was recorded: Slurm may have the job.
            if created_here and not (isinstance(error, KeyboardInterrupt) and folder.exists()):
                _remove_created_files(folder, settings.snapshot_root)
                on_error.close()  # NFS keeps a removed file in its folder for as long as it is open.
                _remove_empty_folders(folder)
            if isinstance(error, OSError):
                raise Refused(
                    f"cannot write the run folder: {error}. Mend that, or choose another --base_folder."
                ) from None
            raise
        on_error.pop_all()
    if laptop.served:
        laptop.served.confirm(settings.run_name)
    return Submission(log.folder, lock, job_id)


def _fence(earlier: TrackedRun | None, say: Callable[[str], object]) -> None:
    """Let the earlier submission's tasks die, in case they live on a node that is only cut off."""
    if not earlier or earlier.moved_from:
        return
    if seconds := fence(earlier.folder, earlier.settings, earlier.view):
        say(
            f"waiting {seconds:.0f} s, in case tasks of the last job live on a node that is cut off"
        )
        time.sleep(seconds)


def _prepare_work_dir(prepared: PreparedRun, earlier_run: TrackedRun | None) -> list[str]:
    """Update the --snapshot copy, if there is one, and return notes for the user."""
    notes, copied_at, snapshot = [], 0.0, prepared.snapshot
    if earlier_run and earlier_run.view.submitted:
        PendingUpdate(earlier_run.folder).discard()
        was_snapshot = has_snapshot(earlier_run)
        copied_at = earlier_run.view.submitted_at if was_snapshot else 0
        if was_snapshot != bool(snapshot):
            notes.append(
                f"the run last worked in {earlier_run.settings.work_dir}, and now in "
                f"{prepared.settings.work_dir}: files that it saved there stay where they are"
            )
    return notes + (snapshot.copy(copied_at) if snapshot else [])


def _record(prepared: PreparedRun, folder: RunFolder, launcher: events.Process) -> EventLog:
    # The key is made only now, while a background supervisor is busy starting.
    settings, key = prepared.settings, credentials.generate()
    folder.write_settings(settings)
    folder.write_key(settings.submission, key)
    log = EventLog(folder, settings.submission)
    log.add(replace(prepared.submitted, launcher=launcher))
    log.reserve_space()
    return log


def _submit_detached(prepared: PreparedRun, log: EventLog, say: Callable[[str], object]) -> str:
    """Submit a detached run's job, and return its id."""
    backend = prepared.backend
    waiters.register(prepared.settings)
    try:
        job = backend.submit(prepared.target, prepared.request, prepared.env)
        with contextlib.suppress(OSError):  # The scheduler can find the job without this event.
            log.add(job)
        warning = backend.check_new_job(prepared.target, job)
    except Refused as refusal:
        ending = Ending("failed", events.Failure("setup", str(refusal)))
        lifecycle_of(JobLog(prepared.settings, log.folder)).advance(
            Actor(Purpose.REPORT, ending=ending)
        )
        raise
    if warning:
        say(warning)
    return job.job_id


def _remove_created_files(folder: RunFolder, snapshot_root: str) -> None:
    """Remove the files that psboot created for a submission."""
    with contextlib.suppress(OSError):
        Neighbours(folder, snapshot_root).unlink()
        move_copy(folder, folder.code)
        shutil.rmtree(folder.code)  # Nothing has run there. On a full disk it has no manifest.
    files = (folder.settings, folder.events, folder.credentials, folder.snapshot_list, folder.lock)
    for path in files:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _remove_empty_folders(folder: RunFolder) -> None:
    for path in (folder.train, folder.logs, folder.gpu, folder.meta, folder.code, folder.path):
        with contextlib.suppress(OSError):
            os.rmdir(path)
