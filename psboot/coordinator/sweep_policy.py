"""Runs a grid of trials: each free slot takes the next one at once."""

from collections import Counter, deque
from collections.abc import Callable

from msgspec import Struct

from psboot.coordinator import blame
from psboot.coordinator.backoff import QUICK_SECONDS, backoff_seconds
from psboot.coordinator.blame import Suspect
from psboot.coordinator.shutdown import Shutdown
from psboot.coordinator.slot_health import Place, SlotHealth
from psboot.coordinator.state import SharedState
from psboot.coordinator.trial_queue import TrialQueue
from psboot.plan.layout import place_tasks
from psboot.plan.sweep import Trial, trials_of
from psboot.plan.tasks import Cluster, Task
from psboot.protocol import events, messages
from psboot.runs.hints import blames_the_node, error_line
from psboot.runs.view import RunView
from psboot.spec.grid import grid_size


class _Running(Struct):
    trial: Trial
    task: Task
    attempt: int
    began: float
    last_active: float
    hung: bool = False


class SweepPolicy:
    """The policy of `--sweep`. It skips the trials that `past` shows to have succeeded."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state = state
        self._settings = state.settings
        self._attempt = past.attempt + 1
        done = {number for number, trial in past.trials.items() if trial.state == "succeeded"}
        grid = trials_of(state.settings, past.trial_numbers)
        waiting = [trial for trial in grid if trial.number not in done]
        self._starts = Counter({number: trial.attempt + 1 for number, trial in past.trials.items()})
        self._restarts: Counter[int] = Counter()
        self._unfinished = {trial.number for trial in waiting}
        # Slot 0 of every node comes first, so that a short grid spreads out.
        slots = place_tasks(state.settings, state.nodes.usable_reports())
        self._free = deque(sorted(slots, key=lambda slot: (slot.slot, slot.node_rank)))
        self._health = SlotHealth(slots)
        self._queue = TrialQueue(waiting, self._health)
        self._running: dict[str, _Running] = {}
        self._failures: dict[int, events.Failure] = {}
        self._fatal: list[Suspect] = []
        self._interrupted = False
        self._shutdown = Shutdown(state, self._attempt)

    def start(self) -> None:
        skipped = grid_size(self._settings.sweep) - len(self._unfinished)
        self._state.record(events.AttemptStarted(self._attempt, (), skipped_trials=skipped))
        self._state.broadcast(Cluster({}, self._settings.num_nodes))
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        match message:
            case messages.Heartbeat():
                for name in message.active:
                    if name in self._running:
                        self._running[name].last_active = self._state.now
                return
            case events.Progress():
                return
            case events.TaskStarted():
                self._state.record(message)
            case messages.TaskExited() if running := self._running.get(message.task):
                if running.attempt == message.attempt:
                    self._exited(running, message)
            case messages.Cleared():
                self._shutdown.cleared(node, message)
        self._advance()

    def tick(self) -> None:
        state = self._state
        if stuck := self._shutdown.tick():
            self.fail(stuck)
        for name, running in self._running.items():
            node = running.task.node
            if (
                not running.hung
                and state.is_hung(running.last_active)
                and not state.is_overdue(node)
            ):
                running.hung = True
                state.send(node, messages.Dump(name))
        self._advance()

    def extend_deadlines(self, seconds: float) -> None:
        self._shutdown.deadline += seconds
        for running in self._running.values():
            running.last_active += seconds

    def interrupt(self, cause: str) -> None:
        self._interrupted = True
        if cause == "kill":
            self._shutdown.clear()
        self._shutdown.begin()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        if not self._interrupted:
            self._fatal.append(suspect)
        heard = self._state.nodes.heard
        self._running = {n: r for n, r in self._running.items() if r.task.node in heard}
        self._shutdown.begin()
        self._shutdown.forget_lost_nodes()
        self._advance()

    def _exited(self, running: _Running, exited: messages.TaskExited) -> None:
        trial, task, code = running.trial, running.task, exited.exit_code
        del self._running[task.name]
        place = self._health.place_of(task)
        if exited.asked and not running.hung:
            self._state.record(events.TaskEnded(task.name, "stopped", code))
        elif code == 0 and not exited.asked:
            self._state.record(events.TaskEnded(task.name, "succeeded", code))
            self._unfinished.discard(trial.number)
            self._queue.acquit(place)
            for bad in self._health.succeeded(place, trial.number, self._state.now):
                self._say_aside(bad, f"trials that fail there succeed elsewhere ({bad.last_error})")
        else:
            self._failed(running, exited, place)
        if exited.lost_gpus and self._health.set_aside(place, for_good=True):
            self._say_aside(place, "the GPU is lost")
        if not exited.left_processes:
            self._free.append(task)
        else:
            why = f"processes of {task.name} outlast SIGKILL"
            if self._health.set_aside(place, for_good=True):
                self._say_aside(place, why)
            elif not place.is_aside:
                self.fail(
                    Suspect(self._state.now, blame.node_failure(task.node, f"is stuck: {why}"))
                )

    def _failed(self, running: _Running, exited: messages.TaskExited, place: Place) -> None:
        trial, task, now = running.trial, running.task, self._state.now
        explain = blame.hang_failure if running.hung else blame.task_failure
        failure = explain(self._settings, task, exited)
        self._state.record(events.TaskEnded(task.name, "failed", exited.exit_code, failure))
        was_quick = now - running.began < QUICK_SECONDS
        symptom = bool(exited.lost_gpus) or blames_the_node(exited.last_lines)
        self._health.failed(place, trial.number, now, error_line(failure), symptom=symptom)
        if self._restarts[trial.number] < self._settings.max_restarts:
            self._restarts[trial.number] += 1
            wait = backoff_seconds(self._restarts[trial.number]) if was_quick else 0
            self._queue.restart(trial, now + wait)
        else:
            self._failures[trial.number] = failure
            self._unfinished.discard(trial.number)
            self._queue.doubt(trial, place, was_quick=was_quick, has_symptom=symptom)

    def _say_aside(self, place: Place, why: str) -> None:
        node = [each for each in self._health.places if each.node == place.node]
        is_whole = len(node) > 1 and all(each.is_aside for each in node)
        if all(each.is_aside and each.returns_at_successes is None for each in node):
            self._state.nodes.set_aside(place.node)
        name = f"node {place.node}" if is_whole else place.name
        self._state.record(events.Note(f"{name} is set aside, and its trials run elsewhere: {why}"))

    def _advance(self) -> None:
        now, health = self._state.now, self._health
        if not self._shutdown.begun:
            self._fill(lambda at: self._queue.take(at, now) if health.takes_work(at, now) else None)
        if not (self._shutdown.begun or self._running or self._queue.has_work):
            self._free = deque(sorted(self._free, key=lambda s: len(health.place_of(s).strikes)))
            self._fill(lambda at: None if at.is_aside else self._queue.take_as_last_resort(at))
        if not self._running and (self._shutdown.begun or not self._queue.has_work):
            self._shutdown.clear()
        if self._shutdown.complete and not self.outcome:
            self.outcome = self._conclude()

    def _fill(self, choose: Callable[[Place], Trial | None]) -> None:
        for _ in range(len(self._free)):
            slot = self._free.popleft()
            if not self._state.nodes.is_usable(slot.node):
                continue
            if trial := choose(self._health.place_of(slot)):
                self._assign(trial, slot)
            else:
                self._free.append(slot)

    def _assign(self, trial: Trial, slot: Task) -> None:
        task = trial.at(slot)
        attempt = self._starts[trial.number]
        self._starts[trial.number] += 1
        self._running[task.name] = _Running(trial, task, attempt, self._state.now, self._state.now)
        self._health.started(trial.number)
        self._unfinished.add(trial.number)
        self._failures.pop(trial.number, None)
        self._state.record(events.TrialAssigned(trial.key, task, attempt))
        self._state.send(task.node, messages.Start(attempt, (task,)))

    def _conclude(self) -> events.Outcome:
        if self._unfinished and self._fatal:
            return events.Outcome("failed", blame.root_cause(self._fatal))
        if self._unfinished:
            return events.Outcome("interrupted")
        if self._failures:
            return events.Outcome("failed", next(iter(self._failures.values())))
        return events.Outcome("succeeded")
