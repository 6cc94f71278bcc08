"""`psboot restart`: restarts a live run's tasks in the same job, with the current code."""

import os
import time
from collections.abc import Callable

from psboot.base import laptop
from psboot.base.errors import Refused, Unreachable
from psboot.launcher.control import node_commands
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol import events
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.snapshots.snapshot import Snapshot
from psboot.runs.snapshots.update import PendingUpdate

# NFS may take a minute to show the coordinator's RestartAsked event.
_ACKNOWLEDGE_SECONDS = 70


def restart(run: TrackedRun, say: Callable[[str], object]) -> None:
    """Ask for a restart, and wait for the new attempt to begin. Raises Refused or Unreachable."""
    if run.settings.is_executor:
        raise Refused(
            f"{run.folder.name} is the run of a psboot.Executor, whose code comes with its calls. "
            "Run its program again instead."
        )
    launch, name = node_commands.live_launch(run), run.folder.name
    update = PendingUpdate(run.folder)
    for note in _hand_over_code(run, update):
        say(note)
    run.refresh()
    _, problem = node_commands.ask(run, launch.event.nodes[:1], ControlRequest("restart"))
    deadline, is_acknowledged = time.monotonic() + (0 if problem else _ACKNOWLEDGE_SECONDS), False
    attempt = None
    while True:
        for record in run.refresh():
            match record.event:
                case events.RestartAsked():
                    is_acknowledged = True
                case events.AttemptStarted(number) if is_acknowledged:
                    attempt = number
                case events.Note(text, is_warning=True, is_about_code=True):
                    raise Unreachable(f"{text}. Mend that, and restart {name} again.")
                case events.Note(text, is_about_code=True):
                    say(text)
        if attempt is not None and not update.exists():
            say(f"{name} has restarted, as attempt {attempt}")
            return
        if not run.view.live or launch.over:
            raise Unreachable(f"{name} did not restart: it is {run.view.state} now.")
        if not is_acknowledged and time.monotonic() > deadline:
            raise Unreachable(f"{name} did not restart: {problem or 'its log does not show it.'}")
        time.sleep(0.05)


def _hand_over_code(run: TrackedRun, update: PendingUpdate) -> list[str]:
    """Leave the current code for the agents to put in place, and return notes for the user."""
    settings, sent = run.settings, laptop.served
    if sent and os.path.realpath(settings.snapshot_root or "/") != os.path.realpath(sent.folder):
        return [f"{run.folder.name} runs the code in {settings.work_dir}, and not the laptop's"]
    if settings.ssh_host and not sent:
        return [f"{run.folder.name} keeps its code. For new code, restart it from the laptop"]
    if not (settings.snapshot and run.view.submitted):
        return []
    snapshot = Snapshot(run.folder, run.view.submitted.work_dir, run.settings.snapshot_root)
    if not run.settings.snapshot_root:
        raise Refused(f"{run.folder.name} was started by an older psboot, which cannot do this.")
    if snapshot.levels > run.settings.snapshot_levels:
        raise Refused(
            "the code now names a path outside its tree, such as ../data, which this job's copy "
            f"has no link to. Cancel {run.folder.name}, and type its command again."
        )
    update.write(snapshot.contents)
    return snapshot.notes
