"""`psboot restart`: restarts a live run's tasks in the same job, with the current code."""

import time
from collections.abc import Callable

from psboot.base.errors import Unreachable
from psboot.launcher.control import node_commands
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol import events
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.snapshot import Snapshot

# NFS may take a minute to show the coordinator's RestartAsked event.
_ACKNOWLEDGE_SECONDS = 70


def restart(run: TrackedRun, say: Callable[[str], object]) -> None:
    """Ask for a restart, and wait for the new attempt to begin. Raises Refused or Unreachable."""
    launch, name = node_commands.live_launch(run), run.folder.name
    if run.settings.snapshot and run.view.submitted:
        for note in Snapshot(run.folder, run.view.submitted.work_dir).copy(0):
            say(note)
    run.refresh()
    _, problem = node_commands.ask(run, launch.event.nodes[:1], ControlRequest("restart"))
    deadline, is_acknowledged = time.monotonic() + (0 if problem else _ACKNOWLEDGE_SECONDS), False
    while True:
        for record in run.refresh():
            if is_acknowledged and isinstance(record.event, events.AttemptStarted):
                say(f"{name} has restarted, as attempt {record.event.attempt}")
                return
            is_acknowledged |= isinstance(record.event, events.RestartAsked)
        if not run.view.live or launch.over:
            raise Unreachable(f"{name} did not restart: it is {run.view.state} now.")
        if not is_acknowledged and time.monotonic() > deadline:
            raise Unreachable(f"{name} did not restart: {problem or 'its log does not show it.'}")
        time.sleep(0.05)
