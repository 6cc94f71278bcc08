"""The policy of a sweep: a queue of trials, of which each free slot takes the next at once."""

import math
from collections import Counter, deque
from collections.abc import Callable

from psboot.coordinator.gangs.checkpoint_choice import CheckpointChoice, any_failed
from psboot.coordinator.gangs.gang import Gang, Phase
from psboot.coordinator.gangs.node_cleanup import NodeCleanup
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.coordinator.sweeps.device_health import Device, DeviceHealth
from psboot.coordinator.sweeps.slot_pool import SlotPool
from psboot.coordinator.sweeps.trial_queue import TrialQueue
from psboot.coordinator.sweeps.trial_run import TrialRun
from psboot.plan.roles import TRIAL
from psboot.plan.trials import Trial, TrialSlot, trials_of
from psboot.protocol import events, messages
from psboot.runs.hints import blames_the_node, error_line
from psboot.runs.view import RunView

# A trial that failed this shortly before its node's last message is taken to have died with it.
DYING_NODE_SECONDS = 2


class SweepPolicy:
    """The policy of `--sweep`. It skips the trials that `past` shows to have succeeded."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state, self._past = state, past
        self._checkpoints: dict[int, CheckpointChoice] = {}
        self._settings = state.settings
        self._attempt = past.attempt + 1
        done = {number for number, trial in past.trials.items() if trial.state == "succeeded"}
        grid = trials_of(state.settings, past.trial_numbers)
        self._trials = {trial.number: trial for trial in grid if trial.number not in done}
        self._starts = Counter({number: trial.attempt + 1 for number, trial in past.trials.items()})
        self._restarts: Counter[int] = Counter()
        self._unfinished = set(self._trials)
        self._pool = SlotPool(state)
        # Those that have failed in an earlier job must not use up this one before the others run.
        failed = {number for number, trial in past.trials.items() if trial.state == "failed"}
        order = sorted(self._trials, key=lambda n: past.launch is not None and n in failed)
        self._queue = TrialQueue(map(self._trials.__getitem__, order), self._pool.health)
        self._running: dict[str, TrialRun] = {}
        self._failures: dict[int, events.Failure] = {}
        # For each node, when its latest trials failed for good.
        self._last_failures: dict[str, deque[tuple[float, int]]] = {}
        self._fatal: list[Suspect] = []
        self._is_restart_asked = False
        self._holds_until = math.inf
        self._is_stopping = False
        self._cleanup: NodeCleanup | None = None

    def start(self) -> None:
        skipped = self._settings.trial_count - len(self._unfinished)
        self._state.record(events.AttemptStarted(self._attempt, (), skipped_trials=skipped))
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        if isinstance(message, messages.Cleared) and self._cleanup:
            self._cleanup.cleared(node, message)
            self._advance()
        for name in {task.partition(".")[0] for task in messages.tasks_in(message)}:
            if run := self._running.get(name):
                run.receive(message)
                if self._collect_if_over(run):
                    self._advance()

    def tick(self) -> None:
        if self._cleanup and (stuck := self._cleanup.overdue_node()):
            self.fail(stuck)
        self._for_each_gang(Gang.tick)

    def interrupt(self, cause: str) -> None:
        self._is_stopping = True
        self._for_each_gang(lambda gang: gang.interrupt(cause))

    def restart(self) -> None:
        if not (self._is_stopping or self._cleanup):
            self._state.record(events.RestartAsked())
            self._is_restart_asked, self._holds_until = True, math.inf
            self._for_each_gang(Gang.stop)

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:  # noqa: ARG002
        node = suspect.failure.node or ""
        for when, number in self._last_failures.pop(node, ()):
            if when > suspect.time - DYING_NODE_SECONDS and number in self._failures:
                del self._failures[number]
                self._unfinished.add(number)
                self._queue.cancel_retry(self._trials[number])
                self._queue.restart(self._trials[number], self._state.now)
        if self._is_holding and not self._failures:
            self._is_restart_asked, self._holds_until = True, math.inf
        self._stop_trials_on(suspect)
        self._pool.take_in_new_nodes()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        if not self._state.is_interrupted:
            self._fatal.append(suspect)
        self._is_stopping = True
        self._stop_trials_on(suspect)
        self._for_each_gang(Gang.stop)

    def _for_each_gang(self, act: Callable[[Gang], None]) -> None:
        for run in list(self._running.values()):
            act(run.gang)
            self._collect_if_over(run)
        self._advance()

    def _stop_trials_on(self, lost: Suspect) -> None:
        for run in [run for run in self._running.values() if lost.failure.node in run.gang.nodes]:
            run.gang.node_left(lost, is_replaced=True)
            self._collect_if_over(run)
        if self._cleanup:
            self._cleanup.forget_lost_nodes()

    def _collect_if_over(self, run: TrialRun) -> bool:
        """Record the end of a trial that is over, and free its slot. Returns whether it is over."""
        if run.gang.phase is not Phase.OVER:
            return False
        del self._running[run.name]
        state, health = self._state, self._pool.health
        failure = run.gang.root_cause()
        if lost_node := run.gang.lost_node:  # Then the trial has not failed, and may run elsewhere.
            if failure and failure.kind == "node":
                lost_node.followers = failure.followers
            failure = None
        device = health.device_of(run.slot)
        state.record(run.end_event(failure))
        self._take_end(run, failure, device)
        for node, faults in run.gpu_faults():
            self._pool.mark_sick(node, faults)
            if state.nodes.spares and not self._pool.has_sound_gpus(node):
                state.try_evict(blame.gpu_fault_failure(node, faults))
                self._pool.take_in_new_nodes()
        if run.has_left_processes:
            self._discard_slot(run, device)
        else:
            self._pool.give_back(run.slot)
        return True

    def _take_end(self, run: TrialRun, failure: events.Failure | None, device: Device) -> None:
        """Decide whether a trial that is over runs again."""
        state, health = self._state, self._pool.health
        goes_back = run.gang.go_back_a_checkpoint(failure)
        if run.gang.succeeded:
            self._unfinished.discard(run.trial.number)
            del self._checkpoints[run.trial.number]
            self._queue.drop_retries(device)
            for bad in health.succeeded(device, run.trial.number, state.now):
                self._report_set_aside(
                    bad, f"trials that fail there succeed elsewhere ({bad.last_error})"
                )
        elif failure and not goes_back:
            self._take_failure(run, failure, device)
        else:
            health.stopped(run.trial.number)
            self._queue.restart(run.trial, state.now, run.gang.nodes)

    def _discard_slot(self, run: TrialRun, device: Device) -> None:
        self._pool.discard(run.slot)
        why = f"processes of {run.name} outlast SIGKILL"
        if self._pool.health.set_aside(device, for_good=True):
            self._report_set_aside(device, why)
        elif not device.is_aside:
            failure = blame.node_failure(run.slot.node, f"is stuck: {why}")
            self._fatal.append(Suspect(self._state.now, failure))
            self._is_stopping = True
            for other in self._running.values():
                other.gang.stop()

    def _take_failure(self, run: TrialRun, failure: events.Failure, device: Device) -> None:
        trial, now = run.trial, self._state.now
        was_quick = now - run.gang.began < QUICK_SECONDS
        symptom = bool(run.gpu_faults()) or blames_the_node(failure.last_lines)
        self._pool.health.failed(device, trial.number, now, error_line(failure), symptom=symptom)
        if run.gpu_faults():  # The GPU gets no more work, so this cannot repeat.
            self._queue.restart(trial, now)
        elif self._restarts[trial.number] < self._settings.max_restarts:
            self._restarts[trial.number] += 1
            wait = backoff_seconds(self._restarts[trial.number]) if was_quick else 0
            self._queue.restart(trial, now + wait)
        else:
            self._failures[trial.number] = failure
            self._unfinished.discard(trial.number)
            self._queue.retry_elsewhere(trial, device, was_quick=was_quick, has_symptom=symptom)
            for node in run.slot.nodes:
                self._last_failures.setdefault(node, deque(maxlen=1024)).append((now, trial.number))

    def _report_set_aside(self, device: Device, why: str) -> None:
        state = self._state
        on_node = [other for other in self._pool.health.devices if other.node == device.node]
        is_whole = len(on_node) > 1 and all(other.is_aside for other in on_node)
        name = f"node {device.node}" if is_whole else device.name
        state.record(events.Note(f"{name} is set aside, and its trials run elsewhere: {why}"))
        is_for_good = all(
            other.is_aside and other.returns_at_successes is None for other in on_node
        )
        if is_for_good and state.nodes.spares:
            state.try_evict(blame.node_failure(device.node, f"is unhealthy: {why}"))
            self._pool.take_in_new_nodes()

    def _advance(self) -> None:
        state, pool = self._state, self._pool
        is_meant_to_end = self._is_stopping or self._is_holding
        is_clean = self._cleanup and self._cleanup.is_complete
        if is_clean and self._queue.has_work and not is_meant_to_end:
            self._cleanup = None  # The last trial died with its node, and must run again.
        may_start = not (self._is_stopping or self._cleanup)
        if may_start and self._is_restart_asked and not (self._running or state.maybe_writing):
            self._restart_sweep()
        if may_start and not (self._is_restart_asked or self._is_holding):
            now, health = state.now, pool.health
            self._fill(
                lambda device: (
                    self._queue.take(device, now, state.maybe_writing)
                    if health.takes_work(device, now)
                    else None
                )
            )
            if not (self._running or self._queue.has_work):
                pool.free = deque(sorted(pool.free, key=lambda s: len(health.device_of(s).strikes)))
                self._fill(
                    lambda device: (
                        None if device.is_aside else self._queue.take_as_last_resort(device)
                    )
                )
        if not (self._running or self._cleanup) and (self._is_stopping or self._is_finished()):
            self._cleanup = NodeCleanup(state, self._attempt, state.nodes.workers)
        if self._cleanup and self._cleanup.is_complete and not self.outcome:
            self.outcome = self._conclude()

    @property
    def _is_holding(self) -> bool:
        return self._holds_until < math.inf

    def _is_finished(self) -> bool:
        """Tell whether an idle sweep is over. This may begin the hold, or add a fatal failure."""
        state = self._state
        if self._queue.has_work and not self._is_holding:
            if self._pool.slots:
                return False
            node = self._pool.last_sick_node or state.nodes.names[0]
            failure = blame.node_failure(
                node, "is unhealthy, and too few sound GPUs remain for a trial"
            )
            self._fatal.append(Suspect(state.now, failure))
            self._is_stopping = True
            return True
        if self._failures and self._settings.hold and not self._is_holding:
            self._holds_until = state.now + self._settings.hold
            state.record(events.Holding(next(iter(self._failures.values())), self._settings.hold))
        return not self._is_holding or state.now >= self._holds_until

    def _restart_sweep(self) -> None:
        """Queue all trials that have not succeeded, reload the code, and reset device health."""
        self._is_restart_asked = False
        self._unfinished |= self._failures.keys()
        self._failures.clear()
        self._pool.health = DeviceHealth(self._pool.slots)
        self._queue = TrialQueue(
            map(self._trials.__getitem__, sorted(self._unfinished)), self._pool.health
        )
        self._state.broadcast(messages.Check(self._attempt, reloads=True))
        skipped = self._settings.trial_count - len(self._unfinished)
        self._state.record(events.AttemptStarted(self._attempt, (), skipped_trials=skipped))

    def _fill(self, choose: Callable[[Device], Trial | None]) -> None:
        """Offer each free slot to `choose`, and start the trial that it returns."""
        free = self._pool.free
        for _ in range(len(free)):
            slot = free.popleft()
            if trial := choose(self._pool.health.device_of(slot)):
                self._assign(trial, slot)
            else:
                free.append(slot)

    def _assign(self, trial: Trial, slot: TrialSlot) -> None:
        if trial.number not in self._checkpoints:
            name, before = TRIAL.task_name(trial.number), self._past.trials.get(trial.number)
            failed = before is not None and any_failed([before.exit_code])
            last = self._past.checkpoints.get(name)
            self._checkpoints[trial.number] = CheckpointChoice(
                self._state, name, last, writer_failed=failed
            )
        checkpoints = self._checkpoints[trial.number]
        run = TrialRun(self._state, trial, slot, self._starts[trial.number], checkpoints)
        self._starts[trial.number] += 1
        self._running[run.name] = run
        self._pool.health.started(trial.number)
        self._unfinished.add(trial.number)
        self._failures.pop(trial.number, None)

    def _conclude(self) -> events.Outcome:
        if self._unfinished and self._fatal:
            return events.Outcome("failed", blame.root_cause(self._fatal))
        if self._unfinished:
            return events.Outcome("interrupted")
        if self._failures:
            return events.Outcome("failed", next(iter(self._failures.values())))
        return events.Outcome("succeeded")
