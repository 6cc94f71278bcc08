"""Runs trials in a pool of slots, for a policy that says which trial goes where."""

from collections import Counter
from collections.abc import Callable

from psboot.coordinator.gangs.checkpoint_choice import CheckpointChoice, any_failed
from psboot.coordinator.gangs.gang import Gang, Phase
from psboot.coordinator.gangs.node_cleanup import NodeCleanup
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.sweeps.device_health import Device
from psboot.coordinator.sweeps.shared_services import SharedServices
from psboot.coordinator.sweeps.slot_pool import SlotPool
from psboot.coordinator.sweeps.trial_run import TrialRun
from psboot.plan.roles import TRIAL
from psboot.plan.trials import Trial, TrialSlot
from psboot.protocol import events, messages
from psboot.runs.view import RunView

# Takes a trial that is over, its failure unless a node or a service is to blame, and its device.
TakeEnd = Callable[[TrialRun, events.Failure | None, Device], None]


class TrialRunner:
    """The slots, the trials that run in them, and the services that those share."""

    def __init__(self, state: SharedState, past: RunView, take_end: TakeEnd) -> None:
        self.attempt, self.pool = past.attempt + 1, SlotPool(state)
        self.services = SharedServices(state, self.attempt)
        self.running: dict[str, TrialRun] = {}
        self.is_stopping = False
        self.cleanup: NodeCleanup | None = None
        self._state, self._past, self._take_end = state, past, take_end
        self._checkpoints: dict[int, CheckpointChoice] = {}
        self._starts = Counter({number: trial.attempt + 1 for number, trial in past.trials.items()})
        self._fatal: list[Suspect] = []

    @property
    def may_start(self) -> bool:
        return not (self.is_stopping or self.cleanup) and self.services.are_up

    def receive(self, node: str, message: messages.Message) -> bool:
        """Take a message, and tell whether the policy may now have something to do."""
        names = {task.partition(".")[0] for task in messages.tasks_in(message)}
        has_news = isinstance(message, messages.Cleared)
        if isinstance(message, messages.Cleared) and self.cleanup:
            self.cleanup.cleared(node, message)
        if (services := self.services.gang) and not names.isdisjoint(services.tasks):
            services.receive(message)
            self._tend_services()
            has_news = True
        for run in filter(None, [self.running.get(name) for name in names]):
            run.receive(message)
            has_news |= self._collect_if_over(run)
        return has_news

    def tick(self) -> None:
        if self.cleanup and (stuck := self.cleanup.overdue_node()):
            self.fail(stuck)
        if self.services.gang:
            self.services.gang.tick()
            self._tend_services()
        self.for_each_gang(Gang.tick)

    def interrupt(self, cause: str) -> None:
        self.is_stopping = True
        self.for_each_gang(lambda gang: gang.interrupt(cause))

    def node_left(self, suspect: Suspect) -> None:
        self._stop_tasks_on(suspect)
        self._tend_services()
        self.pool.take_in_new_nodes()

    def fail(self, suspect: Suspect) -> None:
        if not self._state.is_interrupted:
            self._fatal.append(suspect)
        self.is_stopping = True
        self._stop_tasks_on(suspect)
        self.for_each_gang(Gang.stop)

    def give_up(self, failure: events.Failure) -> None:
        """Stop all trials for a failure. Those that end at once are collected at the next tick."""
        self._fatal.append(Suspect(self._state.now, failure))
        self.is_stopping = True
        for run in self.running.values():
            run.gang.stop()

    def give_up_for_lack_of_slots(self) -> None:
        node = self.pool.last_sick_node or self._state.nodes.names[0]
        self.give_up(
            blame.node_failure(node, "is unhealthy, and too few sound GPUs remain for a trial")
        )

    def for_each_gang(self, act: Callable[[Gang], None]) -> None:
        for run in list(self.running.values()):
            act(run.gang)
            self._collect_if_over(run)

    def fill(self, choose: Callable[[Device], Trial | None]) -> None:
        """Offer each free slot to `choose`, and start the trial that it returns."""
        free = self.pool.free
        for _ in range(len(free)):
            slot = free.popleft()
            if trial := choose(self.pool.health.device_of(slot)):
                self._start(trial, slot)
            else:
                free.append(slot)

    def clean_up(self) -> bool:
        """Have the nodes kill what the trials have left. Returns True once they have."""
        self.cleanup = self.cleanup or NodeCleanup(
            self._state, self.attempt, self._state.nodes.workers
        )
        return self.cleanup.is_complete

    def close(self) -> events.Outcome:
        """End the services, and return the outcome of a run that has not finished its work."""
        if self.services.gang:
            self.services.gang.interrupt("kill")
        if self._fatal:
            return events.Outcome("failed", blame.root_cause(self._fatal))
        return events.Outcome("interrupted")

    def report_set_aside(self, device: Device, why: str) -> None:
        state = self._state
        on_node = [other for other in self.pool.health.devices if other.node == device.node]
        is_whole = len(on_node) > 1 and all(other.is_aside for other in on_node)
        name = f"node {device.node}" if is_whole else device.name
        state.record(events.Note(f"{name} is set aside, and its trials run elsewhere: {why}"))
        is_for_good = all(
            other.is_aside and other.returns_at_successes is None for other in on_node
        )
        if is_for_good and state.nodes.spares:
            state.try_evict(blame.node_failure(device.node, f"is unhealthy: {why}"))
            self.pool.take_in_new_nodes()

    def _tend_services(self) -> None:
        if self.is_stopping or self.services.are_up:
            return
        self.for_each_gang(Gang.stop)
        if not self.running and (failure := self.services.recover()):
            self.give_up(failure)

    def _stop_tasks_on(self, lost: Suspect) -> None:
        if self.services.gang:
            self.services.gang.node_left(lost, is_replaced=True)
        for run in [run for run in self.running.values() if lost.failure.node in run.gang.nodes]:
            run.gang.node_left(lost, is_replaced=True)
            self._collect_if_over(run)
        if self.cleanup:
            self.cleanup.forget_lost_nodes()

    def _collect_if_over(self, run: TrialRun) -> bool:
        """Record the end of a trial that is over, and free its slot. Returns whether it is over."""
        if run.gang.phase is not Phase.OVER:
            return False
        del self.running[run.name]
        state, health = self._state, self.pool.health
        failure = run.gang.conclude()
        if lost_node := run.gang.lost_node:  # Then the trial has not failed, and may run elsewhere.
            if failure and failure.kind == "node":
                lost_node.followers = failure.followers
            failure = None
        if not self.services.are_up:
            failure = None
        if run.gang.succeeded:
            del self._checkpoints[run.trial.number]
        device = health.device_of(run.slot)
        state.record(run.end_event(failure))
        self._take_end(run, failure, device)
        for node, faults in run.gpu_faults():
            self.pool.mark_sick(node, faults)
            if state.nodes.spares and not self.pool.has_sound_gpus(node):
                state.try_evict(blame.gpu_fault_failure(node, faults))
                self.pool.take_in_new_nodes()
        if run.has_left_processes:
            self._discard_slot(run, device)
        else:
            self.pool.give_back(run.slot)
        return True

    def _discard_slot(self, run: TrialRun, device: Device) -> None:
        self.pool.discard(run.slot)
        why = f"processes of {run.name} outlast SIGKILL"
        if self.pool.health.set_aside(device, for_good=True):
            self.report_set_aside(device, why)
        elif not device.is_aside:
            self.give_up(blame.node_failure(run.slot.node, f"is stuck: {why}"))

    def _start(self, trial: Trial, slot: TrialSlot) -> None:
        if trial.number not in self._checkpoints:
            name, before = TRIAL.task_name(trial.number), self._past.trials.get(trial.number)
            failed = before is not None and any_failed([before.exit_code])
            last = self._past.checkpoints.get(name)
            self._checkpoints[trial.number] = CheckpointChoice(
                self._state, name, last, writer_failed=failed, skips=self._past.skips.get(name)
            )
        checkpoints = self._checkpoints[trial.number]
        run = TrialRun(
            self._state, trial, slot, self._starts[trial.number], checkpoints, self.services.tasks
        )
        self._starts[trial.number] += 1
        self.running[run.name] = run
        self.pool.health.started(trial.number)
