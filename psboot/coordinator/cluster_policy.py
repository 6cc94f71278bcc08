"""Runs all tasks together, in one attempt after another."""

import signal

from msgspec import Struct

from psboot.coordinator.gangs.gang import Attempt
from psboot.coordinator.gangs.lone_restarts import LoneRestarts, could_restart_alone
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.protocol import events, messages
from psboot.runs.view import RunView

_BY_TERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


class _Pause(Struct):
    """The time between two attempts: a wait, and then a check of all nodes."""

    until: float
    # Under --hold: what the run ends with, unless it is restarted in time.
    failure: events.Failure | None = None
    unchecked: set[str] | None = None


class ClusterPolicy:
    """The policy of tasks that run together. `past` is the run so far."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state = state
        self._settings = state.settings
        self._restarts_left = state.settings.max_restarts
        self._quick_failures = 0
        self._is_doomed = self._is_restart_asked = self._has_advised = False
        self._pause: _Pause | None = None
        self._lone = LoneRestarts(state)
        self._attempt = Attempt(state, past.attempt + 1, self._lone, state.checkpoint)

    def start(self) -> None:
        self._attempt.start()
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        if isinstance(message, messages.Checked):
            self._checked(node, message)
        elif not self._pause:
            self._attempt.receive(node, message)
        self._advance()

    def tick(self) -> None:
        attempt, state = self._attempt, self._state
        if not attempt.shutdown.begun:
            attempt.tick()
        elif stuck := attempt.shutdown.tick():
            if state.try_evict_stuck(stuck.failure):
                self.node_left(stuck, is_replaced=True)
            else:
                self.fail(stuck)
        self._advance()

    def interrupt(self, cause: str) -> None:
        self._attempt.interrupt(cause)
        self._advance()

    def restart(self) -> None:
        if self._attempt.succeeded or self._is_doomed or self._state.is_interrupted:
            return
        self._state.record(events.RestartAsked())
        self._is_restart_asked = True
        if self._pause and self._pause.unchecked is None:
            self._pause = _Pause(self._state.now)
        self._attempt.stop()
        self._advance()

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:
        if not self._pause:
            self._attempt.node_left(suspect, is_replaced=is_replaced)
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        self._is_doomed = True
        if self._pause:  # The last attempt's failure has been dealt with, unless it is held.
            self.outcome = self.outcome or events.Outcome(
                "failed", self._pause.failure or suspect.failure
            )
        else:
            self._attempt.fail(suspect)
        self._advance()

    def _advance(self) -> None:
        if not self._pause:
            self._attempt.advance()
            if self._attempt.shutdown.complete and not self.outcome:
                self._conclude()
        if self._pause and not self.outcome:
            self._move_on(self._pause)

    def _conclude(self) -> None:
        attempt, state = self._attempt, self._state
        failure = None if attempt.succeeded else attempt.root_cause()
        self._lone.call_off()
        is_free = self._is_restart_asked or attempt.lost_node
        # Neither a sick card nor a failed evaluator is mended by training again.
        could_help = not attempt.is_trained and not (failure and failure.kind == "node")
        may_restart = not self._is_doomed and (is_free or (self._restarts_left and could_help))
        if attempt.succeeded:
            self.outcome = events.Outcome("succeeded")
        elif may_restart and not state.is_interrupted and self._is_restart_asked:
            self._pause = _Pause(state.now)
        elif not failure or (
            state.is_interrupted and (may_restart or failure.exit_code in _BY_TERM)
        ):
            self.outcome = events.Outcome("interrupted")
        elif may_restart and attempt.lost_node:
            state.record(events.Restarting(attempt.lost_node))
            self._pause = _Pause(state.now)
        elif may_restart:
            self._plan_restart(failure)
        elif (
            self._settings.hold
            and failure.kind != "node"
            and not (self._is_doomed or state.is_interrupted)
        ):
            state.record(events.Holding(failure, self._settings.hold))
            self._pause = _Pause(state.now + self._settings.hold, failure)
        else:
            self.outcome = events.Outcome("failed", failure)

    def _plan_restart(self, failure: events.Failure) -> None:
        state = self._state
        is_quick = state.now - self._attempt.began < QUICK_SECONDS
        self._quick_failures = self._quick_failures + 1 if is_quick else 0
        self._restarts_left -= 1
        wait = backoff_seconds(self._quick_failures)
        self._pause = _Pause(state.now + wait)
        state.record(events.Restarting(failure, wait))
        culprit = self._attempt.tasks.get(f"{failure.role}-{failure.task}")
        is_news = failure.kind == "task" and not (self._has_advised or failure.followers)
        if is_news and culprit and could_restart_alone(self._settings, culprit):
            self._has_advised, count = True, self._settings.max_worker_restarts
            state.record(
                events.Note(
                    f"with --max_worker_restarts={count + 1} or more, {culprit.name} could have "
                    "restarted alone, while the others trained on"
                )
            )

    def _move_on(self, pause: _Pause) -> None:
        state, number = self._state, self._attempt.number + 1
        if pause.failure and (state.is_interrupted or state.now >= pause.until):
            self.outcome = events.Outcome("failed", pause.failure)
        elif state.is_interrupted:
            self.outcome = events.Outcome("interrupted")
        elif pause.unchecked is None:
            if state.now >= pause.until:
                pause.unchecked = set(state.nodes.heard)
                pause.until = state.now + self._settings.ready_timeout
                state.broadcast(messages.Check(number, reloads=self._is_restart_asked))
                self._is_restart_asked = False
        elif not any(node in state.nodes.heard for node in pause.unchecked):
            if self._is_restart_asked:  # It came during the check, and needs one of its own.
                self._pause = _Pause(state.now)
                return
            self._pause, self._attempt = None, Attempt(state, number, self._lone, state.checkpoint)
            self.start()
        elif state.clock.has_passed(pause.until):
            what = f"was not ready to restart within {self._settings.ready_timeout:g} s"
            self.fail(Suspect(state.now, blame.node_failure(min(pause.unchecked), what)))

    def _checked(self, node: str, checked: messages.Checked) -> None:
        pause, state = self._pause, self._state
        if not (pause and pause.unchecked and checked.attempt == self._attempt.number + 1):
            return
        pause.unchecked.discard(node)
        if node == state.nodes.names[0]:
            state.checkpoint = checked.checkpoint
        if checked.gpu_faults:
            unfit = blame.gpu_fault_failure(node, checked.gpu_faults)
            if not state.try_evict(unfit):
                self.fail(Suspect(state.now, unfit))
