"""Tracks a run from another process: reads its event log, and checks that it is still alive."""

import contextlib
import os
import shutil
import time

from msgspec.structs import replace

from psboot.backends.local import local_agents
from psboot.backends.registry import backend_of
from psboot.base import locks, procfs
from psboot.base.errors import Refused, Unreachable
from psboot.lifecycle.conclusion import infer_ending
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.runs.record import RunRecord
from psboot.slurm import site
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Job, JobFingerprint, JobInfo
from psboot.slurm.queue_listing import QueueListing
from psboot.spec.settings import Predecessor, Settings
from psboot.spec.submission import owner_of

_SLURM_POLL_SECONDS = 10
# A job may be pending for days, so after the first minute Slurm is asked less often.
_PENDING_POLL_SECONDS = 30
# After this long, a launcher that has recorded no job will record none.
_SUBMITTING_SECONDS = 600
_POLL_SECONDS = 0.1


class TrackedRun(RunRecord):
    """A `RunRecord` that also asks the backend whether the run is alive.

    If the run has ended with nobody left to record that, and it is this user's, this records it.
    Pass `holds_lock` if the caller holds the run's lock, which then is no sign of a live launcher.
    A caller that reads many runs passes one `listing` to all, and gets recorded endings as they are.
    """

    def __init__(
        self, folder: RunFolder, *, holds_lock: bool = False, listing: QueueListing | None = None
    ) -> None:
        super().__init__(folder)
        # The error message while the backend cannot be reached, and otherwise empty.
        self.no_answer = ""
        # Why the pending job can never start, if that is so.
        self.obstacle: str | None = None
        self._holds_lock, self._listing = holds_lock, listing
        self._opened_at = time.monotonic()
        self._next_poll = 0.0
        self.refresh()

    @property
    def doubt(self) -> str:
        """Return why the recorded state may be wrong, or "" if it is reliable."""
        if self.no_answer:
            return f"{self.no_answer}; this is the last recorded state"
        if self.view.live and self.original:
            return f"this folder is a copy of {self.original}, where the run goes on"
        if self.view.live and self.moved_from:
            return f"this folder was moved from {self.moved_from}, and its job needs it there"
        return ""

    def refresh(self, *, look_now: bool = False) -> list[events.Record]:
        """Update the view and return the new records. `look_now` skips the wait between polls."""
        records, view = self.read(), self.view
        backend = backend_of(self.settings)
        is_locked = not self._holds_lock and locks.is_locked(self.folder.lock)
        is_watched = view.live and backend.is_watched(self, is_locked=is_locked)
        if is_watched or not (view.live or (not self._listing and backend.may_return(self))):
            self.no_answer = ""
        elif look_now or time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + self._seconds_between_polls()
            try:
                liveness, self.no_answer = backend.look(self, self._listing), ""
            except Unreachable as error:
                self.no_answer = str(error)
            else:
                self.obstacle = liveness.obstacle
                if not liveness.is_alive:
                    records += self._conclude_dead_run(liveness.job, is_locked=is_locked)
        return records

    def _seconds_between_polls(self) -> float:
        is_new = time.monotonic() < self._opened_at + 60
        if self.view.state == "pending" and not (is_new or self.settings.on_one_host):
            return _PENDING_POLL_SECONDS
        return _SLURM_POLL_SECONDS if self.view.job else 1

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the run to end, and tell whether it did. Raises Refused if it is removed.

        A job of this user's that can never start is cancelled, or the wait would never end.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.view.live and (left := deadline - time.monotonic()) > 0:
            if self.obstacle and self.folder.is_mine and not self.moved_from:
                self._give_up(self.obstacle)
            time.sleep(min(left, _POLL_SECONDS))
            if not self.folder.exists():
                raise Refused(f"{self.folder.path} was removed or moved before its run ended.")
            self.refresh()
        return not self.view.live

    def _give_up(self, reason: str) -> None:
        self.obstacle = None
        with contextlib.suppress(SlurmError):
            backend_of(self.settings).force_stop(self)
            self.record(events.Ended("failed", events.Failure("setup", reason)))

    def _conclude_dead_run(self, job: JobInfo | None, *, is_locked: bool) -> list[events.Record]:
        """End a dead run, unless its last event has reached the log meanwhile."""
        jobs_asked_about = self.view.job_ids
        records, view = self.read(), self.view
        # The answer is out of date if the run has got a job since, or gone back to the queue.
        is_requeued = any(isinstance(record.event, events.Requeued) for record in records)
        may_be_stale = self._listing is not None and self._listing.may_predate(view.updated_at)
        is_job_new = view.job_ids != jobs_asked_about or (may_be_stale and view.job and not job)
        if not view.live or is_requeued or is_job_new:
            return records
        if view.submitted is None:
            raise DamagedRunError(self.folder, "events.jsonl holds no submission")
        backend = backend_of(self.settings)
        if not (view.launch or view.cancel_requested) and (
            unmet := unmet_predecessor(self.settings, self._listing)
        ):
            ended = unmet
        elif job or view.launch or self.is_log_damaged or (view.job and not backend.is_attached):
            ended = infer_ending(
                view, job, backend.final_output(self), is_detached=self.settings.detach
            )
        else:
            ended = events.Ended("cancelled")  # The launcher was killed before anything ran.
        if self.is_log_damaged:
            view.notes.append("the event log has damaged lines, so its end may be missing")
        # Slurm soon forgets the job, so keep what it says. A local run may be alive on another host.
        is_certain = view.job is not None or time.time() > view.submitted_at + _SUBMITTING_SECONDS
        is_unsure = is_locked or self.is_log_damaged or self.settings.on_one_host or self.moved_from
        is_stored = is_certain and not (is_unsure or may_be_stale) and self.folder.is_mine
        ended = replace(ended, is_inferred=True)
        records.append(events.Record(view.updated_at, "", ended, self.settings.submission))
        view.apply(records[-1])
        if is_stored:
            with contextlib.suppress(OSError):
                EventLog(self.folder).append(records[-1].line())
            # With --on_end, the successor may be the only process left to run that line.
            if view.successor and not (self._listing or self.settings.on_end):
                with contextlib.suppress(SlurmError):
                    backend.force_stop(self)
        return records

    def record(self, event: events.Event) -> bool:
        """Apply an event to the view and try to log it. Returns whether it was written."""
        log = EventLog(self.folder, self.settings.submission)
        if isinstance(event, events.Ended):
            event = replace(event, is_inferred=True)
        self.view.apply(log.record(event))
        with contextlib.suppress(OSError):
            log.add(event)
        return not log.unwritten


def awaited_jobs(settings: Settings) -> list[str]:
    """Return the jobs of the chain that `--after` names, for as long as that run goes on."""
    predecessor = settings.predecessor
    if predecessor is None or not predecessor.is_chain:
        return []
    with contextlib.suppress(Refused):
        run = TrackedRun(RunFolder(predecessor.run_dir))
        if run.settings.submission == predecessor.submission and run.view.live:
            return run.view.job_ids
    return []


def unmet_predecessor(
    settings: Settings, listing: QueueListing | None = None
) -> events.Ended | None:
    """Return the event that ends this run if its `--after` run has ended without success."""
    predecessor = settings.predecessor
    if predecessor is None:
        return None
    try:
        record = RunRecord(RunFolder(predecessor.run_dir))
        record.read()
        # Only the awaited submission counts, not a later one of the same run.
        is_latest = record.settings.submission == predecessor.submission
        view = TrackedRun(record.folder, listing=listing).view if is_latest else record.view
    except Refused:
        return _ending_without_record(predecessor)
    state, failure = view.endings.get(predecessor.submission), None
    if is_latest and not view.live:
        state, failure = view.state, view.failure
    elif is_latest:  # The job ends just before its launcher records the end.
        outcome = view.launch.outcome if view.launch and predecessor.is_attached else None
        if outcome is None:
            return None
        state, failure = outcome.state, outcome.failure
    if state is None:
        return _ending_without_record(predecessor)
    if state == "succeeded":
        return None
    ending = {"cancelled": "was cancelled", "failed": "failed"}.get(str(state), "did not succeed")
    return _cancelled_because_of(
        predecessor, f"which {ending}" + (f": {failure.reason}" if failure else "")
    )


def _ending_without_record(predecessor: Predecessor) -> events.Ended | None:
    """Decide when the `--after` run's ending is not on record.

    For a detached run of one job, Slurm's `afterok` dependency has already checked the exit status.
    """
    return (
        _cancelled_because_of(predecessor, "whose record is gone")
        if predecessor.is_attached or predecessor.is_chain
        else None
    )


def _cancelled_because_of(predecessor: Predecessor, what_happened: str) -> events.Ended:
    reason = f"it was to start after {RunFolder(predecessor.run_dir).name}, {what_happened}"
    return events.Ended("cancelled", events.Failure("setup", reason))


def find_running(folder: RunFolder) -> tuple[list[procfs.ProcessId], list[Job]]:
    """Return the agents on this machine and the jobs of a damaged run. Raises SlurmError."""
    submission = owner_of(folder.path)
    if submission is None:
        return [], []
    fingerprint = JobFingerprint(submission, folder.name, folder.owner)
    has_slurm = shutil.which("squeue") and site.configuration(os.environ)
    return local_agents(submission), list(Job.find_all(fingerprint)) if has_slurm else []
