"""Finding the workers that sit idle after their chief has succeeded."""

from collections.abc import Collection, Iterable

from psboot.base.text import listed
from psboot.coordinator.shared.blame import SETTLE_SECONDS
from psboot.coordinator.shared.state import SharedState
from psboot.plan.tasks import Task
from psboot.protocol import messages
from psboot.protocol.events import Note

_IDLE_SECONDS = 60


class IdleWorkers:
    """Finds the workers that have done no work for a minute since their chief succeeded."""

    def __init__(self, state: SharedState, workers: Collection[Task]) -> None:
        self._state, self._since = state, state.now
        self._last_busy = {task.name: state.now for task in workers}
        state.orders.append((sorted({task.node for task in workers}), messages.WatchWorkload()))

    @property
    def is_new(self) -> bool:
        """Tell whether it is too early for any worker to have been found idle."""
        return self._state.now <= self._since + _IDLE_SECONDS + SETTLE_SECONDS

    def saw_work(self, names: Iterable[str]) -> None:
        self._last_busy.update(dict.fromkeys(self._last_busy.keys() & names, self._state.now))

    def find_idle(self, running: Collection[str]) -> list[str]:
        """Return the running workers that should be stopped, and tell the user of them."""
        state = self._state
        idle = [
            name
            for name, busy in self._last_busy.items()
            if name in running and state.clock.has_passed(busy + _IDLE_SECONDS)
        ]
        if idle:
            note = f"stopping {listed(idle)}: idle for a minute after the chief succeeded"
            state.record(Note(note))
        return idle
