"""`psboot cancel`."""

import contextlib
import signal
import time

from psboot import procfs
from psboot.cli.arguments import Given
from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say
from psboot.errors import UsageError
from psboot.node.startup import CANCEL_SIGNAL
from psboot.runs import events
from psboot.runs.event_log import EventLog
from psboot.runs.run import Run
from psboot.slurm.commands import SlurmError

# What the run gets beyond its grace, before Slurm is asked to end it.
_PATIENCE_SECONDS = 30


def _cancel(given: Given) -> int:
    run = open_run(given)
    name, view = run.settings.run_name, run.view
    if not view.live:
        say(f"{name} has already ended ({view.state})")
        return 0
    launcher = view.submitted.launcher if view.submitted else None
    if (
        run.settings.backend == "local"
        and launcher
        and launcher.host != events.Process.current().host
    ):
        raise UsageError(f"{name} runs on {launcher.host}. Cancel it there.")
    try:
        # First the record, so that no requeue can slip in.
        EventLog(run.folder).add(events.Interrupted("cancelled", by="user"))
        run.refresh()
        _ask_to_stop(run)
        if not _ends_within(run, run.settings.grace + _PATIENCE_SECONDS):
            _force(run)
    except (OSError, SlurmError) as error:
        say(f"could not cancel {name}: {error}")
        return 1
    say(f"{name} is {'still stopping' if view.live else view.state}")
    return 0


def _ask_to_stop(run: Run) -> None:
    """Prefer our own signal: a plain scancel would cut the grace down to the site's KillWait."""
    view, launch = run.view, run.view.launch
    if view.submitted and view.submitted.launcher.runs_here() and not run.settings.detach:
        procfs.send(view.submitted.launcher.pid, signal.SIGTERM)
    elif launch and not launch.over and run.job:
        with contextlib.suppress(SlurmError):  # The step may have just ended.
            run.job.signal(str(int(CANCEL_SIGNAL)), launch.event.step)
            return
        _force(run)
    elif view.live:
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
        EventLog(run.folder).add(events.Ended("cancelled"))
        run.refresh()


def _ends_within(run: Run, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while run.view.live and time.monotonic() < deadline:
        time.sleep(0.1)
        news = [record.event for record in run.refresh()]
        if any(isinstance(event, events.Requeued) for event in news):
            _force(run)
        elif any(isinstance(event, events.Launched) for event in news):
            _ask_to_stop(run)
    return not run.view.live


VERB = Verb("cancel", "Stop a run in good order, and wait for it to end.", _cancel)
