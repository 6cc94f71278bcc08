"""Checks that a new job gets past the site's limits, and tries a smaller request if it does not.

Limits that psboot cannot read show only once the job is pending.
"""

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

from psboot.base.errors import Refused
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.submitting.prepare import PreparedRun, prepare
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.slurm.commands import SlurmError
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job
from psboot.slurm.pending import is_given_up, names_a_size_limit, reason_to_give_up
from psboot.spec.settings import Settings

T = TypeVar("T")
# The scheduler first looks at a new job within about this time.
_SCHEDULER_SECONDS = 3
_POLL_SECONDS = 0.5
_NOT_YET_CHECKED = ("", "Priority")


class JobGivenUpError(Refused):
    """A job was taken out of the queue, since waiting would not have helped."""

    def __init__(self, reason: str, job: Job | None) -> None:
        super().__init__(reason)
        self.job = job


def with_smaller_retry(
    invocation: Invocation,
    prepared: PreparedRun,
    start: Callable[[PreparedRun], T],
    say: Callable[[str], object],
) -> T:
    """Start a run. If what psboot added to its request is over a limit, start it again with less."""
    try:
        return start(prepared)
    except Refused as refusal:
        if not (JobPlan.of(prepared.settings).may_shrink and names_a_size_limit(str(refusal))):
            raise
        job = refusal.job if isinstance(refusal, JobGivenUpError) else None
    info = job.info_if_known() if job and not JobPlan.of(prepared.settings).knows_limits else None
    code_from = prepared.snapshot.source if prepared.snapshot else None
    smaller = prepare(invocation, info.qos if info else "", code_from)
    say(f"that request was over a limit of the site, so psboot asks again: {smaller.notes[0]}")
    return start(smaller)


def watch_new_job(settings: Settings, job: Job) -> None:
    """Wait for the scheduler's first look at a detached job. Raises JobGivenUpError."""
    deadline = time.monotonic() + _SCHEDULER_SECONDS
    while (info := job.info_if_known()) and info.waiting:
        if reason := reason_to_give_up(JobPlan.of(settings), job, info):
            with contextlib.suppress(SlurmError):
                job.cancel()
                raise JobGivenUpError(reason, job)
        if info.reason not in _NOT_YET_CHECKED or time.monotonic() > deadline:
            return
        time.sleep(_POLL_SECONDS)


def watch_background_supervisor(settings: Settings) -> None:
    """Give another process time to find that its job is over a limit. Raises JobGivenUpError."""
    run, deadline = (
        RunRecord(RunFolder(settings.run_dir)),
        time.monotonic() + 2 * _SCHEDULER_SECONDS,
    )
    view = run.view
    while view.live and not view.launch and time.monotonic() < deadline:
        if view.job and view.job.reason not in _NOT_YET_CHECKED:
            deadline = min(deadline, time.monotonic() + 1)
        time.sleep(0.05)
        run.read()
    raise_if_given_up(settings, view)


def raise_if_given_up(settings: Settings, view: RunView) -> None:
    """Raise JobGivenUpError if an attached run has ended in the queue, or a smaller one may pass."""
    if view.launch or not view.failure:
        return
    text = " ".join((view.failure.reason, *view.failure.last_lines))
    job = Job(view.job.job_id, view.job.cluster) if view.job else None
    if is_given_up(view.failure.reason):
        raise JobGivenUpError(view.failure.reason, job)
    if JobPlan.of(settings).may_shrink and names_a_size_limit(text):
        raise JobGivenUpError(text, job)
