"""Runs a grid of trials: each free slot takes the next one at once."""

import math
from collections import Counter, deque
from collections.abc import Callable

from psboot.coordinator.gangs.shutdown import Shutdown
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.coordinator.sweeps.device_health import Device, DeviceHealth
from psboot.coordinator.sweeps.slot_pool import SlotPool
from psboot.coordinator.sweeps.trial_queue import TrialQueue
from psboot.coordinator.sweeps.trial_run import TrialRun
from psboot.plan.trials import Trial, TrialSlot, trials_of
from psboot.protocol import events, messages
from psboot.runs.hints import blames_the_node, error_line
from psboot.runs.view import RunView

# A trial that failed this shortly before its node was last heard of died with the node.
_DYING_NODE_SECONDS = 2


class SweepPolicy:
    """The policy of `--sweep`. It skips the trials that `past` shows to have succeeded."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state = state
        self._settings = state.settings
        self._attempt = past.attempt + 1
        done = {number for number, trial in past.trials.items() if trial.state == "succeeded"}
        grid = trials_of(state.settings, past.trial_numbers)
        self._trials = {trial.number: trial for trial in grid if trial.number not in done}
        self._starts = Counter({number: trial.attempt + 1 for number, trial in past.trials.items()})
        self._restarts: Counter[int] = Counter()
        self._unfinished = set(self._trials)
        self._pool = SlotPool(state)
        self._queue = TrialQueue(self._trials.values(), self._pool.health)
        self._running: dict[str, TrialRun] = {}
        self._failures: dict[int, events.Failure] = {}
        # For each node, when its latest trials failed for good.
        self._last_failures: dict[str, deque[tuple[float, int]]] = {}
        self._fatal: list[Suspect] = []
        self._is_restart_asked = False
        self._holds_until = math.inf
        self._shutdown = Shutdown(state, self._attempt)

    def start(self) -> None:
        skipped = self._settings.trial_count - len(self._unfinished)
        self._state.record(events.AttemptStarted(self._attempt, (), skipped_trials=skipped))
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        run = self._run_of(getattr(message, "task", ""))
        if run and getattr(message, "attempt", None) != run.attempt:
            return
        match message:
            case messages.Heartbeat():
                for active in filter(None, map(self._run_of, message.active)):
                    active.last_active = self._state.now
                for busy in filter(None, map(self._run_of, message.busy)):
                    if busy.lingerers:
                        busy.lingerers.heard(message)
                return
            case events.TaskStarted() if run and message.task == run.name:
                self._state.record(message)
            case messages.Located() if run:
                run.start(message.checkpoint)
            case messages.TaskExited() if run and message.task in run.alive:
                run.exited(message)
                self._settle(run)
            case messages.Cleared():
                self._shutdown.cleared(node, message)
            case _:
                return
        self._advance()

    def tick(self) -> None:
        if stuck := self._shutdown.tick():
            self.fail(stuck)
        for run in self._running.values():
            run.tick()
        self._advance()

    def interrupt(self, cause: str) -> None:
        if cause == "kill":
            self._shutdown.clear()
        self._shutdown.begin()
        self._stop_trials()

    def restart(self) -> None:
        if not self._shutdown.begun:
            self._state.record(events.RestartAsked())
            self._is_restart_asked, self._holds_until = True, math.inf
            self._stop_trials()

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:  # noqa: ARG002
        node = suspect.failure.node or ""
        for when, number in self._last_failures.pop(node, ()):
            if when > suspect.time - _DYING_NODE_SECONDS and number in self._failures:
                del self._failures[number]
                self._unfinished.add(number)
                self._queue.cancel_retry(self._trials[number])
                self._queue.restart(self._trials[number], self._state.now)
        if self._holds_until < math.inf and not self._failures:
            self._is_restart_asked, self._holds_until = True, math.inf
        self._forget(node, was_silent=suspect.time < self._state.now - self._settings.node_timeout)
        self._pool.take_in_new_nodes()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        if not self._state.is_interrupted:
            self._fatal.append(suspect)
        self._shutdown.begin()
        if suspect.failure.node not in self._state.nodes.heard:
            self._forget(suspect.failure.node or "")
        self._stop_trials()

    def _run_of(self, task: str) -> TrialRun | None:
        return self._running.get(task.partition(".")[0])

    def _stop_trials(self) -> None:
        for run in list(self._running.values()):
            run.stop()
            self._settle(run)
        self._advance()

    def _forget(self, node: str, *, was_silent: bool = False) -> None:
        for run in [run for run in self._running.values() if node in run.slot.nodes]:
            run.lose(node)
            # A node that is only cut off gives its trials their grace, to save into their folders.
            self._settle(run, wait=self._settings.grace * was_silent)
        self._shutdown.forget_lost_nodes()

    def _settle(self, run: TrialRun, wait: float = 0) -> None:
        """Draw the conclusions, if a trial is over."""
        if run.alive:
            return
        del self._running[run.name]
        state, health, failure = self._state, self._pool.health, run.failure()
        device = health.device_of(run.slot)
        state.record(run.ending(failure))
        if run.succeeded:
            self._unfinished.discard(run.trial.number)
            self._queue.drop_retries(device)
            for bad in health.succeeded(device, run.trial.number, state.now):
                self._say_aside(bad, f"trials that fail there succeed elsewhere ({bad.last_error})")
        elif failure:
            self._failed(run, failure, device)
        else:
            health.stopped(run.trial.number)
            self._queue.restart(run.trial, state.now + wait)
        for task, faults in run.faults():
            self._pool.mark_sick(task.node, faults)
            if state.nodes.spares and not self._pool.has_sound_gpus(task.node):
                state.try_evict(blame.gpu_fault_failure(task.node, faults))
                self._pool.take_in_new_nodes()
        if not any(exited.left_processes for exited in run.exits):
            self._pool.give_back(run.slot)
            return
        self._pool.discard(run.slot)
        why = f"processes of {run.name} outlast SIGKILL"
        if health.set_aside(device, for_good=True):
            self._say_aside(device, why)
        elif not device.is_aside:
            self._fatal.append(
                Suspect(state.now, blame.node_failure(run.slot.node, f"is stuck: {why}"))
            )
            self._shutdown.begin()

    def _failed(self, run: TrialRun, failure: events.Failure, device: Device) -> None:
        trial, now = run.trial, self._state.now
        was_quick = now - run.began < QUICK_SECONDS
        symptom = bool(run.faults()) or blames_the_node(failure.last_lines)
        self._pool.health.failed(device, trial.number, now, error_line(failure), symptom=symptom)
        if run.faults():  # The card is used no more, so this cannot repeat.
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

    def _say_aside(self, device: Device, why: str) -> None:
        state = self._state
        node = [each for each in self._pool.health.devices if each.node == device.node]
        is_whole = len(node) > 1 and all(each.is_aside for each in node)
        name = f"node {device.node}" if is_whole else device.name
        state.record(events.Note(f"{name} is set aside, and its trials run elsewhere: {why}"))
        is_for_good = all(each.is_aside and each.returns_at_successes is None for each in node)
        if is_for_good and state.nodes.spares:
            state.try_evict(blame.node_failure(device.node, f"is unhealthy: {why}"))
            self._pool.take_in_new_nodes()

    def _advance(self) -> None:
        state, pool = self._state, self._pool
        is_meant_to_end = state.is_interrupted or self._fatal or self._holds_until < math.inf
        if self._shutdown.complete and self._queue.has_work and not is_meant_to_end:
            self._shutdown = Shutdown(state, self._attempt)  # The last trial died with its node.
        if self._is_restart_asked and not self._running and not self._shutdown.begun:
            self._begin_anew()
        if not (self._shutdown.begun or self._is_restart_asked or self._holds_until < math.inf):
            now, health = state.now, pool.health
            self._fill(lambda at: self._queue.take(at, now) if health.takes_work(at, now) else None)
            if not (self._running or self._queue.has_work):
                pool.free = deque(sorted(pool.free, key=lambda s: len(health.device_of(s).strikes)))
                self._fill(lambda at: None if at.is_aside else self._queue.take_as_last_resort(at))
        if not self._running and (self._shutdown.begun or self._is_at_its_end()):
            self._shutdown.clear()
        if self._shutdown.complete and not self.outcome:
            self.outcome = self._conclude()

    def _is_at_its_end(self) -> bool:
        state = self._state
        if self._queue.has_work and self._holds_until == math.inf:
            if self._pool.slots:
                return False
            node = self._pool.last_sick_node or state.nodes.names[0]
            failure = blame.node_failure(
                node, "is unhealthy, and too few sound GPUs remain for a trial"
            )
            self._fatal.append(Suspect(state.now, failure))
            return True
        if self._failures and self._settings.hold and self._holds_until == math.inf:
            self._holds_until = state.now + self._settings.hold
            state.record(events.Holding(next(iter(self._failures.values())), self._settings.hold))
        return self._holds_until == math.inf or state.now >= self._holds_until

    def _begin_anew(self) -> None:
        """Run all that has not succeeded, with the code as it is now and a clean record."""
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
        free = self._pool.free
        for _ in range(len(free)):
            slot = free.popleft()
            if trial := choose(self._pool.health.device_of(slot)):
                self._assign(trial, slot)
            else:
                free.append(slot)

    def _assign(self, trial: Trial, slot: TrialSlot) -> None:
        run = TrialRun(self._state, trial, slot, self._starts[trial.number])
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
