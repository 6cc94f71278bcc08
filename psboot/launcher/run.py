"""A run as seen from outside: its log, checked against what is really alive."""

import contextlib
import os
import time
from dataclasses import replace

from psboot.base import locks
from psboot.base.errors import UsageError
from psboot.protocol import events
from psboot.runs.conclusion import conclude
from psboot.runs.event_log import EventLog
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.runs.ownership import owner_of
from psboot.runs.tail import last_lines
from psboot.runs.view import RunView
from psboot.slurm import site
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Claim, Job, JobInfo
from psboot.spec.settings import Settings

_SLURM_INTERVAL = 10
# Slurm may requeue a job whose batch script has already given up on it.
_MAY_COME_BACK = ("failed", "preempted", "timed_out")
_COMEBACK_SECONDS = 30 * 86400


def claim_of(settings: Settings, view: RunView, folder: RunFolder) -> Claim:
    """Return what the run's job must match."""
    uid = view.submitted.uid if view.submitted else None
    return Claim(
        settings.submission,
        settings.run_name,
        os.stat(folder.meta).st_uid if uid is None else uid,
        not_before=0 if settings.in_allocation else view.submitted_at,
        not_after=view.queued_at if view.job else time.time(),
        is_enclosing=settings.in_allocation,
    )


class Run:
    """Reads a run folder; never writes to it. Raises UsageError if it cannot."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.view = RunView()
        # Why the state may not be the true one.
        self.doubt = ""
        # Set while Slurm cannot be asked about the job.
        self.no_answer = ""
        self._log = EventLog(folder)
        self._next_question = 0.0
        self._read_settings()
        self.refresh()

    @property
    def job(self) -> Job | None:
        queued = self.view.job
        return Job(queued.job_id, queued.cluster, self._claim) if queued else None

    @property
    def original(self) -> str | None:
        """Return the folder that this one is a copy of, if that still holds the submission."""
        is_there = self._has_moved and owner_of(self._first_path) == self.settings.submission
        return self._first_path if is_there else None

    def refresh(self, *, ask_now: bool = False) -> list[events.Record]:
        """Catch up with the log, and return its new records."""
        records = self._read()
        view = self.view
        if view.live and self._has_live_process():
            pass
        elif self.settings.backend == "local":
            records += self._settle(None)
        elif self._is_in_doubt() and (ask_now or time.monotonic() >= self._next_question):
            self._next_question = time.monotonic() + _SLURM_INTERVAL
            try:
                self.no_answer = self._on_another_cluster()
                records += [] if self.no_answer else self._ask_slurm()
            except SlurmError as error:
                self.no_answer = f"Slurm gave no answer ({error})"
        self.doubt = self._doubt()
        return records

    @property
    def _claim(self) -> Claim:
        return claim_of(self.settings, self.view, self.folder)

    @property
    def _has_moved(self) -> bool:
        with contextlib.suppress(OSError):
            return not os.path.samefile(self._first_path, self.folder.path)
        return True

    def _read_settings(self) -> None:
        settings = self.folder.read_settings()
        self._first_path, self.settings = (
            settings.run_dir,
            replace(settings, run_dir=self.folder.path),
        )

    def _read(self) -> list[events.Record]:
        try:
            records = list(self._log.read())
        except PermissionError as error:
            raise UsageError(f"cannot read {self.folder.events}: {error.strerror}.") from None
        except OSError as error:
            raise DamagedRunError(self.folder, f"events.jsonl: {error.strerror}") from None
        self.view.update(records)
        submitted = self.view.submitted
        if submitted and submitted.submission != self.settings.submission:
            self._read_settings()  # The run has been submitted again.
        if submitted and submitted.run_dir not in ("", self.folder.path):
            for record in records:
                _point_at(getattr(record.event, "failure", None), self.folder)
        return records

    def _has_live_process(self) -> bool:
        """Tell whether a process is sure to record the run's end. Without, Slurm has the say."""
        view = self.view
        if self.settings.detach and view.job:
            return False
        launcher = view.submitted.launcher.state_here() if view.submitted else None
        if launcher and launcher not in "Tt":
            return True
        if self.settings.backend == "local" and view.launch:
            coordinator = view.launch.event.coordinator
            return coordinator.runs_here() or (not launcher and self._is_locked())
        return not view.job and self._is_locked()

    def _is_locked(self) -> bool:
        return self.folder.lock not in _own_locks and locks.is_locked(self.folder.lock)

    def _is_in_doubt(self) -> bool:
        view = self.view
        is_recent = time.time() - view.updated_at < _COMEBACK_SECONDS
        may_return = (
            self.settings.detach and view.job and is_recent and view.state in _MAY_COME_BACK
        )
        return view.live or bool(may_return)

    def _on_another_cluster(self) -> str:
        """Clusters share home folders, and this one knows nothing of another's jobs."""
        home = self.view.submitted.site if self.view.submitted else ""
        if not home or (self.view.job and self.view.job.cluster) or site.cluster_name() == home:
            return ""
        return f"its job is on the cluster {home}, which Slurm here does not answer for"

    def _ask_slurm(self) -> list[events.Record]:
        view = self.view
        if (
            view.job is None
            and not self.settings.in_allocation
            and (found := Job.find(self._claim))
        ):
            view.apply(events.Record.now(events.Queued(found.id)))
        job, launch = self.job, view.launch
        info = job.info() if job else None
        if job is None or info is None or info.over:
            return self._settle(info)
        if self.settings.in_allocation:
            return [] if launch and job.has_step(launch.event.step) else self._settle(None)
        if launch and (info.waiting or info.restarts > launch.event.restarts):
            view.apply(events.Record.now(events.Requeued("Slurm requeued it", counted=False)))
        if view.state == "pending":
            view.job = events.Queued(job.id, job.cluster, info.reason)
        return []

    def _settle(self, info: JobInfo | None) -> list[events.Record]:
        """Nothing runs any more: conclude, unless the last event came in meanwhile."""
        records, view = self._read(), self.view
        if view.live:
            if view.submitted is None:
                raise DamagedRunError(self.folder, "events.jsonl holds no submission")
            if self.settings.detach and view.job:
                ended = conclude(view, info, output=last_lines(self.folder.batch_log, 10))
            elif info or view.launch or self._log.damaged_lines:
                ended = conclude(view, info)
            else:
                ended = events.Ended("cancelled")  # The launcher was killed before anything ran.
            if self._log.damaged_lines:
                view.notes.append("the event log has damaged lines, so its end may be missing")
            records.append(events.Record(view.updated_at, "", ended))
            view.apply(records[-1])
        return records

    def _doubt(self) -> str:
        if self.no_answer:
            return f"{self.no_answer}; this is the last recorded state"
        if self.view.live and self.original:
            return f"this folder is a copy of {self.original}, where the run goes on"
        if self.view.live and self._has_moved:
            return f"this folder was moved from {self._first_path}, and its job needs it there"
        return ""


def _point_at(failure: events.Failure | None, folder: RunFolder) -> None:
    if failure and failure.log:
        failure.log = os.path.join(folder.logs, os.path.basename(failure.log))


# This process's own locks are no sign of another launcher.
_own_locks: set[str] = set()


class RunLock:
    """Keeps other launchers out of a run folder until it is released, or this process ends."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.lock
        self._file = open(folder.lock, "ab")  # noqa: SIM115 - held until `release`
        self.is_held = locks.try_lock(self._file.fileno())
        if self.is_held:
            _own_locks.add(self._path)

    def release(self) -> None:
        if self.is_held:
            _own_locks.discard(self._path)
        self.is_held = False
        self._file.close()
