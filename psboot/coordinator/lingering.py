"""Workers that are still there after their chief has succeeded."""

from collections.abc import Collection

from psboot.base.text import listed
from psboot.coordinator.state import Crew
from psboot.plan.tasks import Task
from psboot.protocol import messages
from psboot.protocol.events import Note

IDLE_SECONDS = 60


class Lingerers:
    """Stops each once it has been idle for a minute: it waits for a chief that will not return."""

    def __init__(self, crew: Crew, tasks: Collection[Task]) -> None:
        self.since = crew.now
        self.dismissed: set[str] = set()
        self.last_busy = {task.name: crew.now for task in tasks}
        self._crew = crew
        self._nodes = {task.name: task.node for task in tasks}
        crew.broadcast(messages.WatchWorkload())

    def heard(self, heartbeat: messages.Heartbeat) -> None:
        self.last_busy.update(dict.fromkeys(self.last_busy.keys() & heartbeat.busy, self._crew.now))

    def stop_idle(self, running: Collection[str]) -> None:
        crew = self._crew
        idle = [
            name
            for name, busy in self.last_busy.items()
            if name in running and name not in self.dismissed and crew.now > busy + IDLE_SECONDS
        ]
        for name in idle:
            self.dismissed.add(name)
            crew.send(self._nodes[name], messages.Stop(name))
        if idle:
            crew.record(
                Note(f"stopping {listed(idle)}: idle for a minute after the chief succeeded")
            )
