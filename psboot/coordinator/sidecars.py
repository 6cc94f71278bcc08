"""Sidecars: tasks that run beside all attempts, and whose exit never ends the run."""

import re

from psboot.coordinator.shared.blame import task_failure
from psboot.coordinator.shared.state import SharedState
from psboot.plan.roles import SIDECAR
from psboot.plan.tasks import Task
from psboot.protocol import events, messages
from psboot.runs.hints import error_line


class Sidecars:
    """Starts the sidecars once, and records their starts and exits."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._tasks: dict[str, Task] = {}

    def start(self, attempt: int) -> None:
        state = self._state
        if not state.settings.sidecar:
            return
        tasks = tuple(task for task in state.nodes.tasks(lasting=True) if task.role == SIDECAR.name)
        self._tasks = {task.name: task for task in tasks}
        state.record(events.SidecarsStarted(tasks))
        state.send(tasks[0].node, messages.Start(attempt, tasks))
        for task, sidecar in zip(tasks, state.settings.sidecar, strict=True):
            if re.search(r"psboot\.port|PSBOOT_PORT", " ".join(sidecar.command)):
                state.record(events.Note(self._connection_hint(task, sidecar.name)))

    def takes(self, message: messages.Message) -> bool:
        """Handle a message if it is about a sidecar, and tell whether it was."""
        task = self._tasks.get(getattr(message, "task", ""))
        if task and isinstance(message, events.TaskStarted):
            self._state.record(message)
        elif task and isinstance(message, messages.TaskExited):
            self._exited(task, message)
        return task is not None

    def _exited(self, task: Task, exited: messages.TaskExited) -> None:
        state = self._state
        state.record(ended := exited.event())
        if ended.state == "failed":
            failure = task_failure(state.settings, task, exited)
            warning = (
                f"the sidecar {state.settings.sidecar[task.index].name} failed, and the run goes on"
            )
            state.record(events.Note(f"{warning}: {error_line(failure)}", is_warning=True))

    def _connection_hint(self, task: Task, name: str) -> str:
        settings, port = self._state.settings, task.address.rpartition(":")[2]
        if settings.on_one_host:
            return f"{name} is at http://localhost:{port}"
        host = task.address.rpartition(":")[0].strip("[]")
        tunnel = f"ssh -N -L {port}:localhost:{port} -J {settings.login} {host}"
        return f"{name} is on {task.node}; to have it at http://localhost:{port}, run: {tunnel}"
