"""The policy of a cluster run: one gang after another, until one succeeds or no restart is left."""

import math

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.coordinator.gangs.checkpoint_choice import CheckpointChoice, any_failed
from psboot.coordinator.gangs.gang import Gang, Phase
from psboot.coordinator.gangs.lone_restarts import LoneRestarts, could_restart_alone
from psboot.coordinator.gangs.node_cleanup import NodeCleanup
from psboot.coordinator.gangs.restart_rules import RestartRules
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState, backoff_seconds
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of
from psboot.protocol import events, messages
from psboot.protocol.packed_cluster import PackedCluster
from psboot.runs.hints import blames_the_gpu, error_line
from psboot.runs.view import RunView


class _Pause(Struct):
    """The time between two attempts: first a wait, and then a health check of the nodes."""

    until: float
    # Under --hold, the failure that the run ends with unless it is restarted in time.
    failure: events.Failure | None = None
    # The nodes that have not answered the check, once it has begun.
    unchecked: set[str] | None = None


class ClusterPolicy:
    """Decides what follows each attempt. `past` is the run's event log so far."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state, self._settings = state, state.settings
        self._restarts_left = (
            math.inf if state.settings.restarts_by_cause else state.settings.max_restarts
        )
        self._rules = RestartRules(past.earlier_failures[past.failures_before_last_save :])
        self._quick_failures = 0
        self._is_fatal = self._is_restart_asked = self._has_advised = self._has_given_up = False
        self._lone_restarts = LoneRestarts(state)
        self._unhealthy: set[str] = set()
        self._gpu_error_on: str | None = None
        self._cleanup: NodeCleanup | None = None
        self._pause: _Pause | None = None
        writers = (t for t in past.history if t.attempt == past.attempt and t.role.drives)
        failed = any_failed(task.exit_code for task in writers)
        self._checkpoints = CheckpointChoice(
            state, "", past.checkpoints.get(""), writer_failed=failed, skips=past.skips.get("")
        )
        self._gang = self._new_gang(past.attempt + 1)

    def start(self) -> None:
        state, gang = self._state, self._gang
        tasks = tuple(gang.tasks.values())
        state.record(events.AttemptStarted(gang.attempt, tasks, gang.held))
        state.broadcast(PackedCluster.of(cluster_of(tasks)))
        gang.start(state.checkpoints)

    def receive(self, node: str, message: messages.Message) -> None:
        if isinstance(message, messages.Checked):
            self._take_check(node, message)
        elif isinstance(message, messages.Cleared) and self._cleanup:
            self._cleanup.cleared(node, message)
        elif not self._pause:
            if isinstance(message, messages.TaskExited) and message.gpu_faults:
                self._take_gpu_faults(node, message)
            self._gang.receive(message)
        self._advance()

    def tick(self) -> None:
        self._gang.tick()
        if self._cleanup and (stuck := self._cleanup.overdue_node()):
            if self._state.try_evict_stuck(stuck.failure):
                self.node_left(stuck, is_replaced=True)
            else:
                self.fail(stuck)
        self._advance()

    def interrupt(self, cause: str) -> None:
        self._gang.interrupt(cause)
        self._advance()

    def restart(self) -> None:
        if self._gang.succeeded or self._is_fatal or self._state.is_interrupted:
            return
        self._state.record(events.RestartAsked())
        self._is_restart_asked = True
        self._state.baselines[""].startup = 0  # The new code may print no steps.
        if self._pause and self._pause.unchecked is None:
            self._pause = _Pause(self._state.now)
        self._gang.stop()
        self._advance()

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:
        if not self._pause:
            self._gang.node_left(suspect, is_replaced=is_replaced)
        if self._cleanup:
            self._cleanup.forget_lost_nodes()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        self._is_fatal = True
        if self._pause:  # The last attempt's failure has been dealt with, unless it is held.
            failure = self._pause.failure or suspect.failure
            self.outcome = self.outcome or events.Outcome("failed", failure)
        else:
            self._gang.fail(suspect)
        if self._cleanup:
            self._cleanup.forget_lost_nodes()
        self._advance()

    def _new_gang(self, attempt: int) -> Gang:
        state, lone = self._state, self._lone_restarts
        tasks = [replace(task, restarts=lone.counts[task.name]) for task in state.nodes.tasks()]
        chief = framework_of(self._settings).chief
        return Gang(
            state,
            attempt,
            tasks,
            chief,
            state.record,
            checkpoints=self._checkpoints,
            lone_restarts=lone,
        )

    def _take_gpu_faults(self, node: str, exited: messages.TaskExited) -> None:
        """Evict the node on which a task's exit showed faulty GPUs, or else mark it unhealthy."""
        state, gang = self._state, self._gang
        if exited.attempt != gang.attempt or exited.task not in gang.alive or gang.is_trained:
            return
        failure = blame.gpu_fault_failure(node, exited.gpu_faults)
        has_spare = bool(state.nodes.spares)
        if state.try_evict(failure):
            time = state.coordinator_time(node, exited.time)
            gang.node_left(Suspect(time, failure), is_replaced=has_spare)
        else:
            self._unhealthy.add(node)

    def _advance(self) -> None:
        gang = self._gang
        if gang.phase >= Phase.KILLING and not self._cleanup:
            self._cleanup = NodeCleanup(self._state, gang.attempt, gang.nodes)
        is_clean = self._cleanup and self._cleanup.is_complete
        if is_clean and gang.phase is not Phase.SEARCHING and not (self._pause or self.outcome):
            self._conclude_attempt()
        if self._pause and not self.outcome:
            self._advance_pause(self._pause)

    def _failure_of_attempt(self) -> tuple[events.Failure | None, bool]:
        """Return why the attempt has failed, and whether a restart would use up no --max_restarts."""
        gang, state = self._gang, self._state
        self._has_given_up = False
        failure, is_free = gang.conclude(), self._is_restart_asked or bool(gang.lost_node)
        if failure and failure.kind == "task" and failure.node in self._unhealthy:
            failure = replace(failure, kind="node")  # So that a requeue avoids the node.
        if failure and failure.node and self._has_followed_its_node(failure):
            state.record(events.BadNode(failure.node, error_line(failure)))
            failure = blame.bad_node_failure(failure)
            is_free |= state.try_evict(failure)
        if gang.plan_next_checkpoint(failure):
            return failure, True
        is_ruled = self._settings.restarts_by_cause and not (
            self._is_restart_asked or state.is_interrupted
        )
        if (
            failure
            and is_ruled
            and failure.kind != "training"
            and (final := self._rules.final(gang, failure))
        ):
            self._has_given_up = True
            return final, False
        return failure, is_free

    def _conclude_attempt(self) -> None:
        """Decide whether the run ends, restarts or holds, once the nodes are clean."""
        gang, state = self._gang, self._state
        failure, is_free = self._failure_of_attempt()
        # Training again would mend neither a faulty GPU, a ruined training nor a failed evaluator.
        could_help = not gang.is_trained and not (failure and failure.kind in ("node", "training"))
        may_restart = not self._is_fatal and (
            is_free or (self._restarts_left and could_help and not self._has_given_up)
        )
        may_hold = self._settings.hold and not (self._is_fatal or state.is_interrupted)
        if gang.succeeded:
            self.outcome = events.Outcome("succeeded")
        elif may_restart and not state.is_interrupted and self._is_restart_asked:
            self._pause = _Pause(state.now)
        elif not failure or (state.is_interrupted and may_restart):
            self.outcome = events.Outcome("interrupted")
        elif may_restart and is_free:
            state.record(events.Restarting(gang.lost_node or failure))
            self._pause = _Pause(state.now)
        elif may_restart:
            self._plan_restart(failure)
        elif may_hold and failure.kind != "node":
            state.record(events.Holding(failure, self._settings.hold))
            self._pause = _Pause(state.now + self._settings.hold, failure)
        else:
            self.outcome = events.Outcome("failed", failure)

    def _has_followed_its_node(self, failure: events.Failure) -> bool:
        """Tell whether a GPU error has come again on the same node, or leaves no doubt and no restart."""
        if (
            failure.kind != "task"
            or self._gang.is_trained
            or not blames_the_gpu(failure.last_lines)
        ):
            return False
        is_again, self._gpu_error_on = failure.node == self._gpu_error_on, failure.node
        is_certain = blames_the_gpu(failure.last_lines, for_certain=True)
        return is_again or (is_certain and not self._restarts_left)

    def _plan_restart(self, failure: events.Failure) -> None:
        state = self._state
        is_quick = state.now - self._gang.began < QUICK_SECONDS
        self._quick_failures = self._quick_failures + 1 if is_quick else 0
        self._restarts_left -= 1
        wait = backoff_seconds(self._quick_failures)
        self._pause = _Pause(state.now + wait)
        state.record(events.Restarting(failure, wait))
        culprit = self._gang.tasks.get(f"{failure.role}-{failure.task}")
        may_advise = failure.kind == "task" and not (self._has_advised or failure.followers)
        if may_advise and culprit and could_restart_alone(self._settings, culprit):
            self._has_advised, count = True, self._settings.max_worker_restarts
            state.record(
                events.Note(
                    f"with --max_worker_restarts={count + 1} or more, {culprit.name} could have "
                    "restarted alone, while the others trained on"
                )
            )

    def _advance_pause(self, pause: _Pause) -> None:
        """Wait out the pause, have the nodes checked, and then start the next attempt."""
        state, nodes = self._state, self._state.nodes
        if pause.failure and (state.is_interrupted or state.now >= pause.until):
            self.outcome = events.Outcome("failed", pause.failure)
        elif state.is_interrupted:
            self.outcome = events.Outcome("interrupted")
        elif pause.unchecked is None:
            if state.now >= pause.until and not state.maybe_writing:
                pause.unchecked = set(nodes.heard)
                pause.until = state.now + self._settings.ready_timeout
                state.broadcast(messages.Check(self._gang.attempt + 1, self._is_restart_asked))
                self._is_restart_asked = False
        elif late := next(filter(nodes.is_needed, pause.unchecked), None):
            if state.clock.has_passed(pause.until):
                what = f"was not ready to restart within {self._settings.ready_timeout:g} s"
                failure = blame.node_failure(late, what)
                if not state.try_evict_stuck(failure):
                    self.fail(Suspect(state.now, failure))
        # A restart that was asked for during the check needs a new check, and so does a lost node.
        elif self._is_restart_asked or state.maybe_writing:
            self._pause = _Pause(state.now)
        else:
            self._start_next_attempt()

    def _start_next_attempt(self) -> None:
        try:
            self._gang = self._new_gang(self._gang.attempt + 1)
        except Refused as error:  # The services do not fit on the nodes that are left.
            reason = f"on the nodes that remain, {error}"
            self.outcome = events.Outcome("failed", events.Failure("setup", reason))
        else:
            self._pause = self._cleanup = None
            self.start()

    def _take_check(self, node: str, checked: messages.Checked) -> None:
        pause, state = self._pause, self._state
        if not (pause and pause.unchecked and checked.attempt == self._gang.attempt + 1):
            return
        pause.unchecked.discard(node)
        if node == state.nodes.names[0]:
            state.checkpoints = checked.checkpoints
        if checked.gpu_faults:
            failure = blame.gpu_fault_failure(node, checked.gpu_faults)
            if not state.try_evict(failure):
                self.fail(Suspect(state.now, failure))
