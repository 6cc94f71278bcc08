"""The coordinator's state machine: messages and time in, orders and events out, with no I/O."""

import math
from collections.abc import Callable, Sequence

from psboot.base.errors import Refused
from psboot.base.text import listed
from psboot.coordinator import gpu_check
from psboot.coordinator.cluster_policy import ClusterPolicy
from psboot.coordinator.port_check import PortCheck
from psboot.coordinator.shared.blame import (
    SET_DOWN,
    Suspect,
    agent_ended,
    node_failure,
    setup_failure,
)
from psboot.coordinator.shared.membership import NodeState
from psboot.coordinator.shared.state import SIGNAL_SPREAD_SECONDS, Policy, SharedState
from psboot.coordinator.sidecars import Sidecars
from psboot.plan.frameworks import Schedule, framework_of
from psboot.protocol import events, messages
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# gRPC gives up a connection to a node that is cut off only after 20 s without an answer.
_HANG_UP_SECONDS = 10


def _sweep_policy(state: SharedState, past: RunView) -> Policy:
    from psboot.coordinator.sweeps.sweep_policy import SweepPolicy

    return SweepPolicy(state, past)


def _executor_policy(state: SharedState, past: RunView) -> Policy:
    from psboot.coordinator.sweeps.executor_policy import ExecutorPolicy

    return ExecutorPolicy(state, past)


POLICIES: dict[Schedule, Callable[[SharedState, RunView], Policy]] = {
    Schedule.TOGETHER: ClusterPolicy,
    Schedule.QUEUED: _sweep_policy,
    Schedule.ON_CALL: _executor_policy,
}


class Coordinator:
    """Tracks the nodes, and leaves the tasks to a policy. `past` is the run's event log so far."""

    def __init__(
        self, settings: Settings, names: Sequence[str], now: float, past: RunView, facts: NodeFacts
    ) -> None:
        self.state = SharedState(settings, names, now)
        self.state.baselines.update(past.baselines)
        self.outcome: events.Outcome | None = None
        self._past, self._facts = past, facts
        self._policy: Policy | None = None
        self._sidecars = Sidecars(self.state)
        self._port_check = PortCheck(self.state)
        self._unprepared = set(names)
        self._join_deadline = now + settings.ready_timeout
        # The nodes that got a stop signal before the job did: when, and their messages since.
        self._signalled: dict[str, tuple[float, list[messages.Message]]] = {}
        self._notes: set[str] = set()
        self._gpus: dict[str, events.GpuReport] = {}

    def receive(self, now: float, node: str, message: messages.Message) -> None:  # noqa: C901, PLR0912 - a case for each message
        state = self.state
        self.state.clock.advance(now)
        if self.outcome:
            return
        state.nodes.hear(node, state.now)
        if state.nodes.state_of(node) is NodeState.LOST:
            if isinstance(message, messages.Cleared):
                self._know_stopped(node)
            return
        if self._holds_back(node, message):
            return
        if isinstance(message, messages.Joined | messages.Heartbeat):
            state.compare_clocks(node, message.time)
        self._port_check.take(message)
        match message:
            case messages.Joined():
                self._join(node, message)
            case events.Staging():
                state.record(message)
                if message.finished:
                    self._prepared(node)
            case events.Note() if message.text not in self._notes:
                self._notes.add(message.text)
                state.record(message)
            case events.TaskPaused():
                state.record(message)
            case events.GpuReport():
                self._gpus[node] = message
                if self._policy:
                    self._policy.receive(node, message)
            case messages.NodeFailed():
                self._lose(node, setup_failure(node, message))
            case messages.Interrupt():
                self.instruct(now, message)
            case messages.Restart() if self._policy:
                self._policy.restart()
            case _ if self._policy and not self._sidecars.takes(message):
                self._policy.receive(node, message)
        self._check_policy()

    def instruct(self, now: float, instruction: messages.Instruction) -> None:
        self.state.clock.advance(now)
        if self.outcome:
            return
        if isinstance(instruction, messages.AgentGone):
            if (node := instruction.node) not in self.state.nodes.names:
                return  # The job may hold more nodes than the run uses.
            what = agent_ended(instruction.how, had_joined=node in self.state.nodes.reports)
            self._lose(node, node_failure(node, SET_DOWN if instruction.is_down else what))
            if not instruction.is_down:  # Its watchdog has killed its tasks by now.
                self._know_stopped(node)
        elif isinstance(instruction, messages.PassOn):
            self.state.broadcast(instruction)
        elif isinstance(instruction, messages.Credit):
            return
        elif self._policy:
            self.state.grace = max(instruction.grace or 0, self.state.grace)
            self.state.is_interrupted, self.state.is_deadline = True, instruction.is_deadline
            self._policy.interrupt(instruction.cause)
            signalled, self._signalled = self._signalled, {}
            for node, (_, held_messages) in signalled.items():
                for message in held_messages:
                    self.receive(now, node, message)
        else:
            self._finish(events.Outcome("interrupted"))
        self._check_policy()

    def take_hang_up(self, now: float, node: str) -> None:
        """Take a lost node's agent to be dead, with its tasks, if it has hung up by itself."""
        last_heard = self.state.nodes.lost.get(node, -math.inf)
        if self.state.clock.advance(now) < last_heard + _HANG_UP_SECONDS:
            self._know_stopped(node)

    def tick(self, now: float) -> None:
        state, settings = self.state, self.state.settings
        self.state.clock.advance(now)
        if self.outcome:
            return
        for node, (since, _) in list(self._signalled.items()):
            if state.clock.has_passed(since + SIGNAL_SPREAD_SECONDS):
                del self._signalled[node]
                self._lose(
                    node, node_failure(node, "was lost: it alone was told to stop, as at a reboot")
                )
        for node, until in list(state.maybe_writing.items()):
            if state.clock.has_passed(until):
                state.know_stopped(node)
        silent = [
            node
            for node, heard in state.nodes.heard.items()
            if state.clock.has_passed(heard + settings.node_timeout)
        ]
        if silent:
            self._blame_self_if_alone()
        for node in silent:
            what = f"was lost: it was silent for {settings.node_timeout:g} s"
            self._lose(node, node_failure(node, what))
        if self._policy:
            self._policy.tick()
        elif state.clock.has_passed(self._join_deadline) and (
            missing := state.nodes.having(NodeState.EXPECTED)
        ):
            hint = "Check the nodes with `psboot doctor --num_nodes N`, or raise --ready_timeout."
            for at, node in enumerate(missing):
                reason = f"{listed(missing[at:])} did not join within {settings.ready_timeout:g} s"
                self._lose(node, events.Failure("node", reason, node, hint=hint))
        self._check_policy()

    def _holds_back(self, node: str, message: messages.Message) -> bool:
        """Hold back a signalled node's messages until it is clear if the whole job is stopping."""
        state = self.state
        may_go_alone = state.settings.survives_node_loss and node != state.nodes.names[0]
        is_signal = isinstance(message, messages.Interrupt) and message.cause == "signal"
        if is_signal and may_go_alone and not state.is_interrupted:
            self._signalled.setdefault(node, (state.now, []))
        if node in self._signalled:
            self._signalled[node][1].append(message)
        return node in self._signalled

    def _blame_self_if_alone(self) -> None:
        """Blame the first node if all others fall silent at once and the run needs them."""
        state = self.state
        first = state.nodes.names[0]
        others = [node for node in state.nodes.heard if node != first]
        is_enough = (
            state.settings.fewest_nodes == 1
            and state.nodes.is_usable(first)
            and not state.nodes.servers
        )
        if len(others) > 1 and not is_enough and all(map(state.is_overdue, others)):
            failure = node_failure(first, "was lost: it cannot reach any other node")
            self._fail(Suspect(min(state.nodes.heard.values()) - 1, failure))

    def _join(self, node: str, joined: messages.Joined) -> None:
        state, report = self.state, joined.report
        state.nodes.join(node, report, state.now)
        state.record(
            events.NodeJoined(node, len(report.gpus), joined.scratch, report.cpus, report.memory)
        )
        if node == state.nodes.names[0]:
            state.checkpoints = joined.checkpoints
        if not state.settings.stage:
            self._prepared(node)

    def _prepared(self, node: str) -> None:
        """Stop waiting for a node. After the last one, check the GPUs and start the policy."""
        self._unprepared.discard(node)
        if self._unprepared or self._policy or self.outcome:
            return
        state = self.state
        if failure := gpu_check.evict_unhealthy_nodes(state, self._facts):
            self._finish(events.Outcome("failed", failure))
            return
        try:
            if unused := gpu_check.unused(state, self._facts):
                state.record(events.Note(unused, is_warning=True))
            if networks := state.nodes.networks():
                state.broadcast(messages.Admit(networks))
            self._policy = POLICIES[framework_of(state.settings).schedule](state, self._past)
            self._policy.start()
            self._sidecars.start(self._past.attempt + 1)
        except Refused as error:
            self._finish(events.Outcome("failed", events.Failure("setup", str(error))))

    def _lose(self, node: str, failure: events.Failure) -> None:
        state = self.state
        if self.outcome or state.nodes.state_of(node) is NodeState.LOST:
            return
        last_heard, has_spare = state.nodes.lose(node), bool(state.nodes.spares)
        if self._policy and last_heard is not None and node not in state.nodes.spares:
            state.expect_cut_off(node, last_heard)
        suspect = Suspect(state.now if last_heard is None else last_heard, failure)
        if not state.try_evict(failure):
            self._fail(suspect)
        elif self._policy:
            self._policy.node_left(suspect, is_replaced=has_spare)
        else:
            self._prepared(node)

    def _know_stopped(self, node: str) -> None:
        self.state.know_stopped(node)
        if self._policy and not self.outcome:
            self._policy.tick()
            self._check_policy()

    def _fail(self, suspect: Suspect) -> None:
        if self._policy:
            self._policy.fail(suspect)
        else:
            self._finish(events.Outcome("failed", suspect.failure))

    def _check_policy(self) -> None:
        if self._policy and self._policy.outcome:
            self._finish(self._policy.outcome)

    def _finish(self, outcome: events.Outcome) -> None:
        if self.outcome is None:
            self.outcome = outcome
            self._port_check.conclude(outcome)
            uses = tuple(use for report in self._gpus.values() for use in report.uses)
            self.state.record(events.GpuReport(uses))
            self.state.record(outcome)
            self.state.orders.append((self.state.nodes.names, messages.Finish()))
