"""A run as seen from outside: its log, checked against what is really alive."""

import contextlib
import os
import time
from dataclasses import replace

from psboot.runs import events
from psboot.runs.conclusion import conclude
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.tail import last_lines
from psboot.runs.view import RunView
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Job, JobInfo

_SLURM_INTERVAL = 10
# Slurm may requeue a job whose batch script has already given up on it.
_MAY_COME_BACK = ("failed", "preempted", "timed_out")
_COMEBACK_SECONDS = 30 * 86400


class Run:
    """Reads a run folder; never writes to it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.settings = replace(folder.read_settings(), run_dir=folder.path)  # It may have moved.
        self.view = RunView()
        # Set while Slurm gives no answer, so that the state is only the last one recorded.
        self.doubt = ""
        self._log = EventLog(folder)
        self._next_question = 0.0
        self.refresh()

    @property
    def job(self) -> Job | None:
        queued = self.view.job
        return Job(queued.job_id, queued.cluster) if queued else None

    def refresh(self) -> list[events.Record]:
        """Catch up with the log, and return its new records."""
        records = self._read()
        view = self.view
        if view.live and self._has_live_process():
            return records
        if self.job is None:
            return records + self._settle(None)
        recent = time.time() - view.updated_at < _COMEBACK_SECONDS
        in_doubt = view.live or (self.settings.detach and recent and view.state in _MAY_COME_BACK)
        if in_doubt and time.monotonic() >= self._next_question:
            self._next_question = time.monotonic() + _SLURM_INTERVAL
            try:
                records += self._ask_slurm(self.job)
                self.doubt = ""
            except SlurmError as error:
                self.doubt = f"Slurm gave no answer ({error}); this is the last recorded state"
        return records

    def _read(self) -> list[events.Record]:
        records = list(self._log.read())
        self.view.update(records)
        return records

    def _has_live_process(self) -> bool:
        view = self.view
        if self.settings.detach and view.job:
            return False
        if view.submitted and view.submitted.launcher.runs_here():
            return True
        if self.settings.backend == "local" and view.launch:
            return view.launch.event.coordinator.runs_here() or is_locked(self.folder)
        return is_locked(self.folder)

    def _ask_slurm(self, job: Job) -> list[events.Record]:
        info, launch = job.info(), self.view.launch
        if info is None or info.over:
            return self._settle(info)
        if self.settings.in_allocation:
            return [] if launch and job.has_step(launch.event.step) else self._settle(None)
        if launch and (info.waiting or info.restarts > launch.event.restarts):
            self.view.apply(events.Record.now(events.Requeued("Slurm requeued it", counted=False)))
        if self.view.state == "pending":
            self.view.job = events.Queued(job.id, job.cluster, info.reason)
        return []

    def _settle(self, info: JobInfo | None) -> list[events.Record]:
        """Nothing runs any more: conclude, unless the last event came in meanwhile."""
        records = self._read()
        if self.view.live:
            if self.settings.detach:
                ended = conclude(self.view, info, output=last_lines(self.folder.batch_log, 10))
            elif info or self.view.launch:
                ended = conclude(self.view, info)
            else:
                ended = events.Ended("cancelled")  # The launcher was killed before anything ran.
            records.append(events.Record(self.view.updated_at, "", ended))
            self.view.apply(records[-1])
        return records


# Closing any descriptor of a file drops the process's lock on it, so never open ours again.
_held_locks: set[str] = set()


def take_lock(folder: RunFolder) -> bool:
    """Lock the run until this process ends. Returns False if another launcher has it."""
    descriptor = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        os.lockf(descriptor, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        return False
    except OSError:
        pass  # This file system has no locks; the process and job checks remain.
    _held_locks.add(folder.lock)
    return True


def is_locked(folder: RunFolder) -> bool:
    if folder.lock in _held_locks:
        return False
    with contextlib.suppress(OSError), open(folder.lock, "rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False
