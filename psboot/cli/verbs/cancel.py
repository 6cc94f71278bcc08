"""`psboot cancel`."""

import contextlib
import signal
import time

from psboot.base import procfs
from psboot.base.errors import UsageError
from psboot.base.signals import CANCEL_SIGNAL
from psboot.cli.verbs.verb import Verb, run_folder
from psboot.display.console import say
from psboot.launcher.remnants import local_agents, remnants
from psboot.launcher.run import Run
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.slurm.commands import SlurmError
from psboot.spec.arguments import Given

# What the run gets beyond its grace, before Slurm is asked to end it.
_PATIENCE_SECONDS = 30
# A launcher records the end at once. Without one, only Slurm can tell.
_ASK_SECONDS = 1


def _cancel(given: Given) -> int:
    folder = run_folder(given)
    try:
        try:
            return _cancel_run(Run(folder))
        except DamagedRunError:
            return _cancel_damaged(folder)
    except SlurmError as error:
        what = "cannot be reached" if error.unanswered else "refused"
        say(f"could not cancel {folder.name}: Slurm {what} ({error}). Try again later.")
        return 1


def _cancel_run(run: Run) -> int:
    name, view = run.folder.name, run.view
    if run.original and view.live:
        raise UsageError(f"{run.folder.path} is a copy. Cancel the run in {run.original}.")
    if not view.live and not run.no_answer:
        _signal_launcher(run, signal.SIGCONT)  # A stopped one still holds the run's lock.
        say(f"{name} has already ended ({view.state})")
        return 0
    host = view.submitted.launcher.host if view.submitted else None
    if run.settings.backend == "local" and host not in (None, events.Process.current().host):
        raise UsageError(f"{name} runs on {host}. Cancel it there.")
    # First the record, so that no requeue can slip in.
    is_recorded = _record(run, events.Interrupted("cancelled", by="user"))
    if run.no_answer:
        _signal_launcher(run, signal.SIGTERM, signal.SIGCONT)
        then = "The run will stop when it reads the request" if is_recorded else "Try again later"
        say(f"Slurm cannot be reached, so {name} may still be live: {run.no_answer}. {then}.")
        return 1
    _ask_to_stop(run)
    if not _ends_within(run, run.settings.grace + _PATIENCE_SECONDS):
        _force(run)
        _ends_within(run, 2 * _ASK_SECONDS)
    if run.no_answer and view.live:
        raise SlurmError(run.no_answer)
    say(f"{name} is {'still stopping' if view.live else view.state}")
    return 0


def _cancel_damaged(folder: RunFolder) -> int:
    agents, job = remnants(folder)
    if job:
        job.cancel()
    for agent in agents:
        procfs.send(agent, CANCEL_SIGNAL)
    did = "it was told to stop" if job or agents else "nothing of it was found running"
    say(f"the record of {folder.name} is damaged; {did}")
    return 0


def _record(run: Run, event: events.Event) -> bool:
    """Put an event in the log if that can be written, and in our view of it in any case."""
    log = EventLog(run.folder, run.settings.submission)
    run.view.apply(log.record(event))
    with contextlib.suppress(OSError):
        log.add(event)
    return not log.unwritten


def _signal_launcher(run: Run, *numbers: int) -> bool:
    launcher = run.view.submitted.launcher if run.view.submitted else None
    if launcher is None or run.settings.detach or not launcher.runs_here():
        return False
    for number in numbers:
        procfs.send(launcher.id, number)
    return True


def _ask_to_stop(run: Run) -> None:
    """Prefer our own signal: a plain scancel would cut the grace down to the site's KillWait."""
    launch, job = run.view.launch, run.job
    has_launcher = _signal_launcher(run, signal.SIGTERM, signal.SIGCONT)
    if run.settings.backend == "local":
        for agent in local_agents(run.settings.submission):
            procfs.send(agent, CANCEL_SIGNAL)
    elif launch and not launch.over and job:
        try:
            job.signal(str(int(CANCEL_SIGNAL)), launch.event.step)
        except SlurmError as error:
            if not error.unanswered:  # The step has just ended, or is suspended.
                _force(run)
            elif not has_launcher:
                raise
    elif not has_launcher:
        _force(run)


def _force(run: Run) -> None:
    launch = run.view.launch
    if run.job and not run.settings.in_allocation:
        run.job.cancel()
    elif run.job and launch:
        run.job.cancel(launch.event.step)  # The allocation is the user's own.
    else:
        return
    if run.view.state == "pending":
        _record(run, events.Ended("cancelled"))


def _ends_within(run: Run, seconds: float) -> bool:
    deadline, next_question = time.monotonic() + seconds, time.monotonic() + _ASK_SECONDS
    while run.view.live and time.monotonic() < deadline:
        time.sleep(0.1)
        if is_due := time.monotonic() > next_question:
            next_question = time.monotonic() + 3 * _ASK_SECONDS
        news = [record.event for record in run.refresh(ask_now=is_due)]
        if any(isinstance(event, events.Requeued) for event in news):
            _force(run)
        elif any(isinstance(event, events.Launched | events.Queued) for event in news):
            _ask_to_stop(run)
    return not run.view.live


VERB = Verb("cancel", "Stop a run in good order, and wait for it to end.", _cancel)
