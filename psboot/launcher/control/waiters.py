"""`--after`: what a waiting run learns of the runs that it waits for, and they of it."""

import contextlib
import os
from collections.abc import Callable, Iterator

from psboot.backends.registry import backend_of
from psboot.base.errors import Refused, SchedulerError
from psboot.lifecycle.actions import Awaited
from psboot.lifecycle.scheduler import JobChange
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.spec.settings import Predecessor, Settings


def awaited_by(settings: Settings, track: Callable[[RunFolder], RunRecord]) -> Awaited:
    each = [_standing_of(predecessor, track) for predecessor in settings.predecessors]
    jobs = tuple(job for awaited in each for job in awaited.jobs)
    return Awaited(jobs, next((awaited.unmet for awaited in each if awaited.unmet), ""))


def register(settings: Settings) -> None:
    """Leave a link to this run in the folder of each of the user's runs that it waits for."""
    for folder in (RunFolder(predecessor.run_dir) for predecessor in settings.predecessors):
        with contextlib.suppress(OSError):
            if folder.is_mine:
                os.makedirs(folder.waiters, 0o755, exist_ok=True)
                os.symlink(settings.run_dir, os.path.join(folder.waiters, settings.submission))


def waiting_for(folder: RunFolder) -> Iterator[RunRecord]:
    """Yield the runs that, by their own logs, still wait for the run in this folder."""
    for submission in os.listdir(folder.waiters) if os.path.isdir(folder.waiters) else ():
        try:
            run = RunRecord(RunFolder(os.readlink(os.path.join(folder.waiters, submission))))
            run.read()
        except (OSError, Refused):
            continue
        is_waiting = run.view.live and not run.view.last_claim
        if is_waiting and run.settings.submission == submission and run.folder.is_mine:
            yield run


def pass_on(folder: RunFolder, submission: str, job: str) -> None:
    """Have the waiting runs wait for one more job. One that misses this finds out when it starts."""
    for run in waiting_for(folder):
        with contextlib.suppress(SchedulerError):
            if run.view.job and submission in (p.submission for p in run.settings.predecessors):
                scheduler = backend_of(run.settings).scheduler(run)
                scheduler.change(run.view.job.job_id, JobChange(after=(job,)))


def _standing_of(predecessor: Predecessor, track: Callable[[RunFolder], RunRecord]) -> Awaited:
    try:
        run = track(RunFolder(predecessor.run_dir))
    except Refused:
        return _without_record(predecessor)
    view = run.view
    state, failure = view.state, view.failure
    if run.settings.submission != predecessor.submission:  # A later submission does not count.
        state, failure = view.endings.get(predecessor.submission, ""), None
    elif view.live:
        # The job ends just before its launcher records the end.
        outcome = view.launch.outcome if view.launch and predecessor.is_attached else None
        if outcome is None:
            return Awaited(tuple(view.job_ids) if predecessor.is_chain else ())
        state, failure = outcome.state, outcome.failure
    if not state:
        return _without_record(predecessor)
    if state == "succeeded":
        return Awaited()
    ending = {"cancelled": "was cancelled", "failed": "failed"}.get(state, "did not succeed")
    return _unmet(predecessor, f"which {ending}" + (f": {failure.reason}" if failure else ""))


def _without_record(predecessor: Predecessor) -> Awaited:
    """For a detached run of one job, the scheduler has already checked the exit status."""
    is_unchecked = predecessor.is_attached or predecessor.is_chain
    return _unmet(predecessor, "whose record is gone") if is_unchecked else Awaited()


def _unmet(predecessor: Predecessor, what_happened: str) -> Awaited:
    name = RunFolder(predecessor.run_dir).name
    return Awaited(unmet=f"it was to start after {name}, {what_happened}")
