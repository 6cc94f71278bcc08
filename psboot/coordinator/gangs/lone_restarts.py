"""Restarting a failed worker or evaluator alone, while the other tasks keep training."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from psboot.coordinator.shared.blame import SETTLE_SECONDS, Evidence, Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.plan.frameworks import framework_of, is_asynchronous
from psboot.plan.tasks import Task
from psboot.spec.settings import Settings


def could_restart_alone(settings: Settings, task: Task) -> bool:
    """Tell whether a task is of a kind that `--max_worker_restarts` applies to."""
    framework = framework_of(settings)
    role = framework.role_of(task)
    is_replaceable = role.is_ranked and task.name != framework.chief and is_asynchronous(settings)
    return is_replaceable or role.is_observer


class LoneRestarts:
    """Counts each task's restarts over all attempts, and keeps those that are not yet due."""

    def __init__(self, state: SharedState) -> None:
        self.counts: Counter[str] = Counter()
        self.waiting: dict[str, tuple[float, Task, Suspect]] = {}
        self._state = state
        self._quick_failures: Counter[str] = Counter()
        self._restarted_at: dict[str, float] = {}

    def plan(self, task: Task, suspect: Suspect) -> bool:
        """Schedule the restart of a failed task. Returns False if it may not restart alone."""
        settings, now, name = self._state.settings, self._state.now, task.name
        has_one_left = self.counts[name] < settings.max_worker_restarts
        if not has_one_left or not could_restart_alone(settings, task):
            return False
        is_quick = now - self._restarted_at.get(name, now) < QUICK_SECONDS
        self._quick_failures[name] = self._quick_failures[name] + 1 if is_quick else 1
        wait = backoff_seconds(self._quick_failures[name])
        if suspect.evidence is Evidence.FOLLOWER:  # If the ps has died, all must restart.
            wait = max(wait, SETTLE_SECONDS)
        self.waiting[name] = now + wait, task, suspect
        return True

    def due(self) -> Iterator[tuple[Task, Suspect]]:
        """Yield and count each restart whose wait is over."""
        for name, (when, task, suspect) in list(self.waiting.items()):
            # The task may have lost its connection to a node that will soon count as lost.
            is_unclear = suspect.evidence is Evidence.FOLLOWER and any(
                map(self._state.is_overdue, self._state.nodes.heard)
            )
            if when <= self._state.now and not is_unclear:
                del self.waiting[name]
                self.counts[name] += 1
                self._restarted_at[name] = self._state.now
                yield replace(task, restarts=self.counts[name]), suspect

    def call_off(self) -> list[Suspect]:
        """Cancel the restarts that are still waiting, and return the failures behind them."""
        suspects = [suspect for _, _, suspect in self.waiting.values()]
        self.waiting.clear()
        return suspects
