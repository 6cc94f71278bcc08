"""The start of a detached run's job: whether the run is its to go on with, and when that is safe."""

import contextlib
import hashlib
import time

from psboot.agent.checkpoint_search import find_checkpoints
from psboot.base.errors import Refused
from psboot.launcher.control.tracking import awaited_jobs, unmet_predecessor
from psboot.launcher.supervising.successor import job_of_submission, submit_after
from psboot.lifecycle.chain import next_step
from psboot.lifecycle.conclusion import infer_ending
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.slurm.commands import RETRY_SECONDS, SlurmError, through_outage
from psboot.slurm.jobs import Job
from psboot.spec.settings import Settings

# Beyond two heartbeats, the time in which an agent that is cut off sees that it has been replaced.
_FENCING_SECONDS = 3
_DISK_SECONDS = 300


class Takeover:
    """A run's log and view, for a batch script that has not started the agents yet."""

    def __init__(self, settings: Settings, folder: RunFolder, job: Job) -> None:
        self._settings, self._folder, self._job = settings, folder, job
        self._log = EventLog(folder, settings.submission)
        self.view = RunView(self._log.read())
        # It was this script that recorded the run's end.
        self.has_ended_run = False

    def record(self, event: events.Event) -> None:
        """Log an event. The agents must find it there, so wait a while for a full disk."""
        lines, deadline = self._log.record(event).line(), time.monotonic() + _DISK_SECONDS
        while True:
            try:
                self._log.append(lines)
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise Refused(f"cannot write the event log: {error.strerror}") from None
            lines = b""  # The log keeps what it could not write.
            time.sleep(RETRY_SECONDS)
        self.view.update(self._log.read())
        self.has_ended_run |= isinstance(event, events.Ended)

    def claim(self) -> bool:
        """Make this job the run's current one. Returns False if it is not to start any task."""
        settings, view = self._settings, self.view
        if view.live and view.cancel_requested:
            self.record(events.Ended("cancelled"))
            return False
        if view.job and view.job.job_id != self._job.id:
            if not (view.live and self._follow(view.job.job_id)):
                return False
        # A launcher that gave up on sbatch has said that nothing will run.
        elif not view.live and (not view.job or view.cancel_requested or view.state == "succeeded"):
            return False
        if view.job is None:
            self.record(events.Queued(self._job.id))
        if view.live and not view.launch and not self._check_predecessor():
            return False
        self._fence()
        if settings.max_jobs > 1:
            # Look again, since a task on a cut-off node may have saved until it was fenced.
            self.record(events.JobStarted(progress_mark(settings, view)))
        return True

    def _follow(self, job_id: str) -> bool:
        """Take over from a job that has ended without handing the run on, as when its node died."""
        settings, view = self._settings, self.view
        if view.successor not in ("", self._job.id):
            return False
        try:
            info = through_outage(job_of_submission(settings, job_id).info)
        except SlurmError:
            return False
        if info and not info.over:
            return False
        if not view.successor:
            self.record(events.SuccessorQueued(self._job.id))
        ended = infer_ending(view, info)
        self.record(step := next_step(settings, view, ended, progress_mark(settings, view)))
        return isinstance(step, events.Requeued)

    def _check_predecessor(self) -> bool:
        """Tell whether the `--after` run has succeeded. If not, queue this run again, or end it."""
        if awaited := awaited_jobs(self._settings):
            self._wait_for(awaited)
        elif unmet := unmet_predecessor(self._settings):
            self.record(unmet)
        else:
            return True
        return False

    def _wait_for(self, awaited: list[str]) -> None:
        reason = "the run that it waits for is still going on"
        try:
            later = through_outage(lambda: submit_after(self._settings, self._job, awaited))
            self.record(events.Requeued(reason, counted=False, job_id=later.id))
        except SlurmError:
            self.record(events.Requeued(reason, counted=False))
            try:
                self._job.requeue()
                self._job.update(f"Dependency=afterany:{':'.join(awaited)}")
            except SlurmError as error:
                problem = f"{reason}, and Slurm does not let this one wait again: {error}"
                self.record(events.Ended("failed", events.Failure("setup", problem)))

    def _fence(self) -> None:
        """Make sure that no task of the launch before is left, on a node that is only cut off."""
        if (launch := self.view.launch) is None:
            return
        with contextlib.suppress(OSError):
            self._folder.mark_replaced(launch.name)
        outcome = launch.outcome
        if launch.left or outcome is None or (outcome.failure and outcome.failure.kind == "node"):
            time.sleep(2 * self._settings.heartbeat_interval + _FENCING_SECONDS)


def progress_mark(settings: Settings, view: RunView) -> str:
    """Return text that changes when the run saves a checkpoint or finishes a trial, or "" if unknown."""
    if settings.max_jobs == 1 or not (settings.checkpoint or settings.trial_count):
        return ""
    ends = {
        (task.task.index, task.state)
        for task in view.history
        if task.role.is_queued and task.state in ("succeeded", "failed")
    }
    # A trial that has failed may run again, and save or succeed then.
    unfinished = [trial.task for trial in view.trials.values() if trial.state != "succeeded"]
    saved = [
        checkpoint
        for trial in (unfinished if settings.trial_count else [None])
        for checkpoint in (find_checkpoints(settings, trial).usable if settings.checkpoint else ())
    ]
    return hashlib.sha256(repr((len(ends), saved)).encode()).hexdigest()[:16]
