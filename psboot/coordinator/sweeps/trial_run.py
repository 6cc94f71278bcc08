"""One start of one trial: a gang whose tasks the event log shows as a single task."""

from collections.abc import Sequence

from msgspec.structs import replace

from psboot.coordinator.gangs.checkpoint_choice import CheckpointChoice
from psboot.coordinator.gangs.gang import Gang
from psboot.coordinator.shared.state import SharedState
from psboot.plan.layout import cluster_of
from psboot.plan.tasks import Task
from psboot.plan.trials import Trial, TrialSlot
from psboot.protocol import events, messages


class TrialRun:
    """Starts a trial in a slot, and sums up its tasks' exits when its `gang` is over."""

    def __init__(  # noqa: PLR0913, PLR0917
        self,
        state: SharedState,
        trial: Trial,
        slot: TrialSlot,
        attempt: int,
        checkpoints: CheckpointChoice,
        services: Sequence[Task],
    ) -> None:
        self.trial, self.slot, self._state = trial, slot, state
        self.exits: list[messages.TaskExited] = []
        tasks = slot.tasks(state.settings, trial)
        self.name = tasks[0].name
        cluster = cluster_of(sorted([*tasks, *services], key=lambda task: (task.role, task.index)))
        self.gang = Gang(
            state,
            attempt,
            tasks,
            self.name,
            self._record_start,
            checkpoints=checkpoints,
            cluster=cluster,
        )
        state.record(events.TrialAssigned(trial.key, slot.whole(trial), attempt))
        self.gang.start()

    def receive(self, message: messages.Message) -> None:
        if isinstance(message, messages.TaskExited) and message.task in self.gang.alive:
            self.exits += [message] if message.attempt == self.gang.attempt else []
        self.gang.receive(message)

    @property
    def has_left_processes(self) -> bool:
        """Tell whether processes of a trial that is over have outlasted SIGKILL."""
        return bool(self.gang.alive) or any(exited.left_processes for exited in self.exits)

    def gpu_faults(self) -> list[tuple[str, dict[str, str]]]:
        """Return each node on which a task's exit showed faulty GPUs, with those faults."""
        return [(self.gang.tasks[e.task].node, e.gpu_faults) for e in self.exits if e.gpu_faults]

    def end_event(self, failure: events.Failure | None) -> events.TaskEnded:
        """Return the trial's end, with the memory and CPU time of all its tasks added up."""
        chief = next((exited for exited in self.exits if exited.task == self.name), None)
        code, vitals = (chief.exit_code, chief.vitals) if chief else (None, None)
        if vitals and len(self.exits) > 1:
            all_vitals = [exited.vitals for exited in self.exits if exited.vitals]
            memory = sum(task_vitals.peak_memory or 0 for task_vitals in all_vitals)
            seconds = sum(task_vitals.cpu_seconds or 0 for task_vitals in all_vitals)
            vitals = replace(vitals, peak_memory=memory or None, cpu_seconds=round(seconds, 2))
        if failure:
            return events.TaskEnded(self.name, "failed", failure.exit_code or code, failure, vitals)
        return events.TaskEnded(
            self.name, "succeeded" if self.gang.succeeded else "stopped", code, None, vitals
        )

    def _record_start(self, event: events.Event) -> None:
        if isinstance(event, events.TaskStarted) and event.task == self.name:
            self._state.record(event)
