"""One start of one trial: a single process, or a small cluster."""

from msgspec.structs import replace

from psboot.coordinator.gangs.idle_workers import IdleWorkers
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import SharedState
from psboot.plan.checkpoints import needs_checkpoint
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of
from psboot.plan.tasks import Task
from psboot.plan.trials import Trial, TrialSlot
from psboot.protocol import events, messages


class TrialRun:
    """It begins at once, and is over when none of its tasks is `alive`."""

    def __init__(self, state: SharedState, trial: Trial, slot: TrialSlot, attempt: int) -> None:
        self.trial, self.slot, self.attempt = trial, slot, attempt
        self.began = self.last_active = state.now
        self._state, self._framework = state, framework_of(state.settings)
        self.tasks = {task.name: task for task in slot.tasks(state.settings, trial)}
        self.name = next(iter(self.tasks))
        self.alive = set(self.tasks)
        self.succeeded = self.lost_a_node = False
        self.exits: list[messages.TaskExited] = []
        self.lingerers: IdleWorkers | None = None
        self._drivers = {
            n for n, task in self.tasks.items() if self._framework.role_of(task).drives
        }
        self._suspects: list[Suspect] = []
        self._dying: list[Suspect] = []
        self._told: set[str] = set()
        self._has_begun = self._is_hung = self._is_ending = False
        state.record(events.TrialAssigned(trial.key, slot.whole(trial), attempt))
        if needs_checkpoint(state.settings):
            state.send(slot.node, messages.Locate(self.tasks[self.name], attempt))
        else:
            self.start("")

    def start(self, checkpoint: str) -> None:
        if self._has_begun or self._is_ending:
            return
        self._has_begun = True
        tasks = sorted(self.tasks.values(), key=lambda task: (task.role, task.index))
        for node in sorted(self.slot.nodes):
            own = tuple(task for task in tasks if task.node == node)
            self._state.send(
                node, messages.Start(self.attempt, own, "", checkpoint, cluster_of(tasks))
            )

    def tick(self) -> None:
        state = self._state
        if self._is_ending or not self._has_begun:
            return
        if self.lingerers:
            self.lingerers.stop_idle(self._drivers)
        elif state.is_hung(self.last_active) and not any(map(state.is_overdue, self.slot.nodes)):
            self._is_hung = self._is_ending = True
            self._told |= self.alive
            for name in sorted(self.alive):
                state.send(self.tasks[name].node, messages.Dump(name))

    def stop(self) -> None:
        """Ask the drivers to stop, and end their servers after them."""
        self._is_ending = True
        if not self._has_begun:
            self.alive.clear()
        for name in sorted((self._drivers & self.alive or self.alive) - self._told):
            self._told.add(name)
            grace = self._state.grace if name in self._drivers else 0
            self._state.send(
                self.tasks[name].node, messages.Stop(name, grace, self._state.is_deadline)
            )

    def lose(self, node: str) -> None:
        self.lost_a_node = True
        self.alive -= {name for name, task in self.tasks.items() if task.node == node}
        self.stop()

    def exited(self, exited: messages.TaskExited) -> None:
        state, task = self._state, self.tasks[exited.task]
        self.alive.discard(task.name)
        self._drivers.discard(task.name)
        self.exits.append(exited)
        time = state.coordinator_time(task.node, exited.time)
        is_dismissed = self.lingerers is not None and task.name in self.lingerers.dismissed
        if self.succeeded:
            return
        if exited.asked and not is_dismissed:
            if dying := blame.dying_suspect(state.settings, task, exited, time):
                self._dying.append(dying)
        elif exited.exit_code != 0 and not is_dismissed:
            self._suspects.append(blame.task_suspect(state.settings, task, exited, time))
        elif self._drivers and not self._is_ending:
            if task.name == self.name and self._framework.has_ps:
                self.lingerers = IdleWorkers(state, [self.tasks[name] for name in self._drivers])
            return
        elif not self._drivers and not self._suspects and not self.lost_a_node:
            dismissed = self.lingerers.dismissed if self.lingerers else set()
            self.succeeded = not any(e.asked and e.task not in dismissed for e in self.exits)
        self.stop()

    def failure(self) -> events.Failure | None:
        """Return why a trial that is over has failed. One that was only stopped has not."""
        if self.succeeded or self.lost_a_node:
            return None
        dumps = [exited for exited in self.exits if exited.asked]
        if self._is_hung and dumps:
            workers = {name: 0.0 for name, task in self.tasks.items() if task.rank >= 0}
            dump = blame.straggler(dumps, {}, workers)
            return blame.hang_failure(self._state.settings, self.tasks[dump.task], dump)
        return blame.root_cause([*self._suspects, *self._dying]) if self._suspects else None

    def ending(self, failure: events.Failure | None) -> events.TaskEnded:
        lead = next((exited for exited in self.exits if exited.task == self.name), None)
        code, vitals = (lead.exit_code, lead.vitals) if lead else (None, None)
        if vitals and len(self.exits) > 1:
            every = [exited.vitals for exited in self.exits if exited.vitals]
            memory, seconds = (
                sum(v.peak_memory or 0 for v in every),
                sum(v.cpu_seconds or 0 for v in every),
            )
            vitals = replace(vitals, peak_memory=memory or None, cpu_seconds=round(seconds, 2))
        if failure:
            return events.TaskEnded(self.name, "failed", failure.exit_code or code, failure, vitals)
        return events.TaskEnded(
            self.name, "succeeded" if self.succeeded else "stopped", code, None, vitals
        )

    def faults(self) -> list[tuple[Task, dict[str, str]]]:
        return [(self.tasks[each.task], each.gpu_faults) for each in self.exits if each.gpu_faults]
