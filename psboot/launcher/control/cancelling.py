"""Cancels a run from another process, even if its launcher is gone or its folder is damaged."""

import signal
import time

from psboot.backends.registry import backend_of, find_running
from psboot.base.errors import Refused, SchedulerError, Unreachable
from psboot.launcher.control.tracking import TrackedRun
from psboot.launcher.control.user_commands import finish_missed_end
from psboot.lifecycle.actions import Purpose
from psboot.protocol import events
from psboot.runs.folder import DamagedRunError, RunFolder

# How long to wait beyond --grace before the run is stopped by force.
_EXTRA_GRACE_SECONDS = 30
# How often to ask the backend whether the run is alive, as no supervisor may record its end.
_POLL_SECONDS = 2


def cancel(folder: RunFolder) -> str:
    """Stop a run gracefully, wait, and return a line on its state. Raises Refused, Unreachable."""
    folder.require_mine("cancel")
    try:
        try:
            outcome = _cancel(run := TrackedRun(folder))
        except DamagedRunError:
            return _cancel_damaged(folder)
    except SchedulerError as error:
        what = "cannot be reached" if error.unanswered else "refused"
        message = f"could not cancel {folder.name}: Slurm {what} ({error}). Try again later."
        raise Unreachable(message) from None
    problem = finish_missed_end(run)
    return f"{outcome}; {problem}" if problem else outcome


def _cancel(run: TrackedRun) -> str:
    name, view, backend = run.folder.name, run.view, backend_of(run.settings)
    if run.original and view.live:
        raise Refused(f"{run.folder.path} is a copy. Cancel the run in {run.original}.")
    if not view.live and not run.no_answer:
        backend.signal_launcher(run)  # A suspended launcher still holds the run's lock.
        return f"{name} has already ended ({view.state})"
    backend.check_can_stop(run)
    # Record the cancel first, so that the job cannot requeue itself in between.
    is_recorded = run.log(events.Interrupted("cancelled", by="user"))
    if run.no_answer:
        backend.signal_launcher(run, signal.SIGTERM)
    else:
        _ask_to_stop(run)
        if not _ends_within(run, run.settings.grace + _EXTRA_GRACE_SECONDS):
            _force_stop(run)
            _ends_within(run, 2 * _POLL_SECONDS)
    if run.no_answer:
        advice = "The run will stop when it reads the request" if is_recorded else "Try again later"
        raise Unreachable(
            f"Slurm cannot be reached, so {name} may still be live: {run.no_answer}. {advice}."
        )
    return f"{name} is {'still stopping' if view.live else view.state}"


def _cancel_damaged(folder: RunFolder) -> str:
    """Cancel a run whose records are unreadable, by searching for its job and local agents."""
    for stop in (running := find_running(folder)):
        stop()
    result = "it was told to stop" if running else "nothing of it was found running"
    return f"the record of {folder.name} is damaged; {result}"


def _ask_to_stop(run: TrackedRun) -> None:
    if not backend_of(run.settings).ask_to_stop(run):
        _force_stop(run)


def _force_stop(run: TrackedRun) -> None:
    """Cancel the run's jobs, if it has any. Raises SchedulerError."""
    if run.view.job:
        for error in filter(None, run.advance(Purpose.CANCEL).tried.values()):
            if run.view.live:
                raise error


def _ends_within(run: TrackedRun, seconds: float) -> bool:
    """Wait for the run to end, and stop it again if it is queued or launched meanwhile."""
    deadline, next_poll = time.monotonic() + seconds, time.monotonic() + _POLL_SECONDS
    while run.view.live and time.monotonic() < deadline:
        time.sleep(0.1)
        if is_due := time.monotonic() > next_poll:
            next_poll = time.monotonic() + _POLL_SECONDS
        new_events = [record.event for record in run.refresh(asks_now=is_due)]
        if any(isinstance(event, events.Requeued) for event in new_events):
            _force_stop(run)
        elif any(isinstance(event, events.Launched | events.Queued) for event in new_events):
            _ask_to_stop(run)
    return not run.view.live
