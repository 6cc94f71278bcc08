"""The policy of a sweep: a queue of trials, of which each free slot takes the next at once."""

import math
from collections import Counter, defaultdict, deque

from psboot.coordinator.gangs.gang import Gang
from psboot.coordinator.gangs.restart_rules import RestartRules
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.coordinator.sweeps.device_health import Device, DeviceHealth
from psboot.coordinator.sweeps.trial_queue import TrialQueue
from psboot.coordinator.sweeps.trial_run import TrialRun
from psboot.coordinator.sweeps.trial_runner import TrialRunner
from psboot.plan.trials import Trial, trials_of
from psboot.protocol import events, messages
from psboot.runs.hints import blames_the_node, error_line
from psboot.runs.view import RunView

# A trial that failed this shortly before its node's last message is taken to have died with it.
DYING_NODE_SECONDS = 2


class SweepPolicy:
    """The policy of `--sweep`. It skips the trials that `past` shows to have succeeded."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state, self._settings = state, state.settings
        self._runner = TrialRunner(state, past, self._take_end)
        self._pool = self._runner.pool
        done = {number for number, trial in past.trials.items() if trial.state == "succeeded"}
        grid = trials_of(state.settings, past.trial_numbers)
        self._trials = {trial.number: trial for trial in grid if trial.number not in done}
        self._restarts: Counter[int] = Counter()
        self._rules: dict[int, RestartRules] = defaultdict(RestartRules)
        self._unfinished = set(self._trials)
        # Those that have failed in an earlier job must not use up this one before the others run.
        failed = {number for number, trial in past.trials.items() if trial.state == "failed"}
        order = sorted(self._trials, key=lambda n: past.launch is not None and n in failed)
        self._queue = TrialQueue(map(self._trials.__getitem__, order), self._pool.health)
        self._failures: dict[int, events.Failure] = {}
        # For each node, when its latest trials failed for good.
        self._last_failures: dict[str, deque[tuple[float, int]]] = {}
        self._is_restart_asked = False
        self._holds_until = math.inf

    def start(self) -> None:
        self._record_attempt()
        if self._unfinished:
            self._runner.services.start()
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        if self._runner.receive(node, message):
            self._advance()

    def tick(self) -> None:
        self._runner.tick()
        self._advance()

    def interrupt(self, cause: str) -> None:
        self._runner.interrupt(cause)
        self._advance()

    def restart(self) -> None:
        if not (self._runner.is_stopping or self._runner.cleanup):
            self._state.record(events.RestartAsked())
            self._is_restart_asked, self._holds_until = True, math.inf
            self._runner.for_each_gang(Gang.stop)
            self._advance()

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
        self._runner.node_left(suspect)
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        self._runner.fail(suspect)
        self._advance()

    def _take_end(self, run: TrialRun, failure: events.Failure | None, device: Device) -> None:
        """Decide whether a trial that is over runs again."""
        state, health = self._state, self._pool.health
        goes_back = run.gang.plan_next_checkpoint(failure)
        if run.gang.succeeded:
            self._unfinished.discard(run.trial.number)
            self._queue.drop_retries(device)
            for bad in health.succeeded(device, run.trial.number, state.now):
                self._runner.report_set_aside(
                    bad, f"trials that fail there succeed elsewhere ({bad.last_error})"
                )
        elif failure and failure.kind == "training":  # No restart or other device would mend it.
            health.stopped(run.trial.number)
            self._failures[run.trial.number] = failure
            self._unfinished.discard(run.trial.number)
        elif failure and not goes_back:
            self._take_failure(run, failure, device)
        else:
            health.stopped(run.trial.number)
            self._queue.restart(run.trial, state.now, run.gang.nodes)

    def _take_failure(self, run: TrialRun, failure: events.Failure, device: Device) -> None:
        trial, now = run.trial, self._state.now
        was_quick = now - run.gang.began < QUICK_SECONDS
        symptom = bool(run.gpu_faults()) or blames_the_node(failure.last_lines)
        self._pool.health.failed(device, trial.number, now, error_line(failure), symptom=symptom)
        has_restart = self._restarts[trial.number] < self._settings.max_restarts
        if self._settings.restarts_by_cause:
            final = self._rules[trial.number].final(run.gang, failure)
            has_restart, failure = final is None, final or failure
        if run.gpu_faults():  # The GPU gets no more work, so this cannot repeat.
            self._queue.restart(trial, now)
        # Training again would not mend a failed evaluator.
        elif has_restart and not run.gang.is_trained:
            self._restarts[trial.number] += 1
            wait = backoff_seconds(self._restarts[trial.number]) if was_quick else 0
            self._queue.restart(trial, now + wait)
        else:
            self._failures[trial.number] = failure
            self._unfinished.discard(trial.number)
            self._queue.retry_elsewhere(trial, device, was_quick=was_quick, has_symptom=symptom)
            for node in run.slot.nodes:
                self._last_failures.setdefault(node, deque(maxlen=1024)).append((now, trial.number))

    def _advance(self) -> None:
        state, runner = self._state, self._runner
        is_meant_to_end = runner.is_stopping or self._is_holding
        if (
            runner.cleanup
            and runner.cleanup.is_complete
            and self._queue.has_work
            and not is_meant_to_end
        ):
            runner.cleanup = None  # The last trial died with its node, and must run again.
        if (
            runner.may_start
            and self._is_restart_asked
            and not (runner.running or state.maybe_writing)
        ):
            self._restart_sweep()
        if runner.may_start and not (self._is_restart_asked or self._is_holding):
            self._start_trials()
        if runner.running or self.outcome:
            return
        if not (runner.is_stopping or runner.cleanup):
            self._hold_or_give_up()
        is_over = state.now >= self._holds_until if self._is_holding else not self._queue.has_work
        if (runner.is_stopping or runner.cleanup or is_over) and runner.clean_up():
            self.outcome = self._conclude()

    @property
    def _is_holding(self) -> bool:
        return self._holds_until < math.inf

    def _start_trials(self) -> None:
        state, pool, queue = self._state, self._pool, self._queue

        def next_trial(device: Device) -> Trial | None:
            may_work = pool.health.takes_work(device, state.now)
            return queue.take(device, state.now, state.maybe_writing) if may_work else None

        self._runner.fill(next_trial)
        if not (self._runner.running or queue.has_work):
            pool.free = deque(
                sorted(pool.free, key=lambda s: len(pool.health.device_of(s).strikes))
            )
            self._runner.fill(lambda d: None if d.is_aside else queue.take_as_last_resort(d))
        for run in self._runner.running.values() if self._failures else ():
            if self._failures.pop(run.trial.number, None):  # It is tried again elsewhere.
                self._unfinished.add(run.trial.number)

    def _hold_or_give_up(self) -> None:
        """Decide what an idle sweep does: without slots it fails, and after failures it may hold."""
        if self._is_holding:
            return
        if self._queue.has_work and not self._pool.slots:
            self._runner.give_up_for_lack_of_slots()
        elif self._failures and self._settings.hold and not self._queue.has_work:
            self._holds_until = self._state.now + self._settings.hold
            first = next(iter(self._failures.values()))
            self._state.record(events.Holding(first, self._settings.hold))

    def _restart_sweep(self) -> None:
        """Queue all trials that have not succeeded, reload the code, and reset device health."""
        self._is_restart_asked = False
        self._unfinished |= self._failures.keys()
        self._failures.clear()
        self._pool.health = DeviceHealth(self._pool.slots)
        self._queue = TrialQueue(
            map(self._trials.__getitem__, sorted(self._unfinished)), self._pool.health
        )
        self._state.broadcast(messages.Check(self._runner.attempt, reloads=True))
        self._record_attempt()

    def _record_attempt(self) -> None:
        skipped = self._settings.trial_count - len(self._unfinished)
        self._state.record(events.AttemptStarted(self._runner.attempt, (), skipped_trials=skipped))

    def _conclude(self) -> events.Outcome:
        unfinished = self._runner.close()
        if self._unfinished:
            return unfinished
        if self._failures:
            return events.Outcome("failed", next(iter(self._failures.values())))
        return events.Outcome("succeeded")
