"""Workers that are still there after their chief has succeeded."""

from collections.abc import Collection

from psboot.base.text import listed
from psboot.coordinator.shared.state import SharedState
from psboot.plan.tasks import Task
from psboot.protocol import messages
from psboot.protocol.events import Note

IDLE_SECONDS = 60


class IdleWorkers:
    """Stops each once it has been idle for a minute: it waits for a chief that will not return."""

    def __init__(self, state: SharedState, tasks: Collection[Task]) -> None:
        self.since = state.now
        self.dismissed: set[str] = set()
        self.last_busy = {task.name: state.now for task in tasks}
        self._state = state
        self._nodes = {task.name: task.node for task in tasks}
        state.orders.append((sorted(set(self._nodes.values())), messages.WatchWorkload()))

    def heard(self, heartbeat: messages.Heartbeat) -> None:
        self.last_busy.update(
            dict.fromkeys(self.last_busy.keys() & heartbeat.busy, self._state.now)
        )

    def begin_anew(self, name: str) -> None:
        if name in self.last_busy:
            self.dismissed.discard(name)
            self.last_busy[name] = self._state.now

    def stop_idle(self, running: Collection[str]) -> None:
        state = self._state
        idle = [
            name
            for name, busy in self.last_busy.items()
            if name in running and name not in self.dismissed and state.now > busy + IDLE_SECONDS
        ]
        for name in idle:
            self.dismissed.add(name)
            state.send(self._nodes[name], messages.Stop(name))
        if idle:
            state.record(
                Note(f"stopping {listed(idle)}: idle for a minute after the chief succeeded")
            )
