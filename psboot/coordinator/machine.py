"""The coordinator: messages and time in, orders and events out. It does no I/O."""

from collections.abc import Sequence

from psboot.base.errors import Refused
from psboot.base.pauses import PauseDetector
from psboot.base.text import listed
from psboot.coordinator import gpu_check
from psboot.coordinator.blame import Suspect, agent_ended, node_failure
from psboot.coordinator.membership import Standing
from psboot.coordinator.policies import POLICIES
from psboot.coordinator.state import Policy, SharedState
from psboot.plan.frameworks import framework_of
from psboot.protocol import events, messages
from psboot.protocol.node_facts import NodeFacts
from psboot.runs.hints import hint_for
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

TICK_SECONDS = 0.5


class Coordinator:
    """Keeps track of the nodes, and leaves the tasks to a policy. `past` is the run so far."""

    def __init__(
        self, settings: Settings, names: Sequence[str], now: float, past: RunView, facts: NodeFacts
    ) -> None:
        self.state = SharedState(settings, names, now)
        self.outcome: events.Outcome | None = None
        self._past, self._facts = past, facts
        self._policy: Policy | None = None
        self._unprepared = set(names)
        self._join_deadline = now + settings.ready_timeout
        self._pauses = PauseDetector(now, 2 * TICK_SECONDS)
        self._notes: set[str] = set()
        self._gpus: dict[str, events.GpuReport] = {}

    def receive(self, now: float, node: str, message: messages.Message) -> None:
        state = self.state
        self._set_clock(now)
        if self.outcome or state.nodes.standing(node) is Standing.LOST:
            return
        state.nodes.hear(node, now)
        if isinstance(message, messages.Joined | messages.Heartbeat):
            state.compare_clocks(node, message.time)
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
            case events.GpuReport():
                self._gpus[node] = message
            case messages.NodeFailed():
                reason, hint = f"node {node}: {message.reason}", hint_for([message.reason])
                self._fail(Suspect(now, events.Failure("setup", reason, node, hint=hint)))
            case messages.Interrupt():
                self.instruct(now, message)
            case _ if self._policy:
                self._policy.receive(node, message)
        self._check_policy()

    def instruct(self, now: float, instruction: messages.Instruction) -> None:
        self._set_clock(now)
        if self.outcome:
            return
        if isinstance(instruction, messages.AgentGone):
            node = self.state.nodes.names[instruction.rank]
            self._lose(
                node, agent_ended(instruction.fate, had_joined=node in self.state.nodes.reports)
            )
        elif isinstance(instruction, messages.PassOn):
            self.state.broadcast(instruction)
        elif isinstance(instruction, messages.Credit):
            return
        elif self._policy:
            self.state.grace = instruction.grace or self.state.grace
            self._policy.interrupt(instruction.cause)
        else:
            self._finish(events.Outcome("interrupted"))
        self._check_policy()

    def tick(self, now: float) -> None:
        state, settings = self.state, self.state.settings
        self._set_clock(now)
        if self.outcome:
            return
        silent = state.nodes.silent_since(now - settings.node_timeout)
        if silent:
            self._blame_self_if_alone()
        for node in silent:
            self._lose(node, f"was lost: it was silent for {settings.node_timeout:g} s")
        if self._policy:
            self._policy.tick()
        elif now > self._join_deadline and (missing := state.nodes.having(Standing.EXPECTED)):
            reason = f"{listed(missing)} did not join within {settings.ready_timeout:g} s"
            hint = "Check the nodes with `psboot doctor --num_nodes N`, or raise --ready_timeout."
            self._fail(Suspect(now, events.Failure("node", reason, missing[0], hint=hint)))
        self._check_policy()

    def _set_clock(self, now: float) -> None:
        self.state.now = now
        if seconds := self._pauses.extension(now):
            self.state.nodes.extend_deadlines(seconds)
            self._join_deadline += seconds
            if self._policy:
                self._policy.extend_deadlines(seconds)

    def _blame_self_if_alone(self) -> None:
        """When several other nodes fall silent together, this node is the one cut off."""
        state = self.state
        first = state.nodes.names[0]
        others = [node for node in state.nodes.heard if node != first]
        if len(others) > 1 and all(map(state.is_overdue, others)):
            failure = node_failure(first, "was lost: it cannot reach any other node")
            self._fail(Suspect(min(state.nodes.heard.values()) - 1, failure))

    def _join(self, node: str, joined: messages.Joined) -> None:
        state = self.state
        state.nodes.join(node, joined.report, state.now)
        state.record(events.NodeJoined(node, len(joined.report.gpus)))
        if not state.settings.stage:
            self._prepared(node)

    def _prepared(self, node: str) -> None:
        self._unprepared.discard(node)
        if not self._unprepared and not self._policy:
            settings, reports = self.state.settings, self.state.nodes.usable_reports()
            if shortage := gpu_check.shortage(self._facts, reports):
                self._finish(events.Outcome("failed", shortage))
                return
            try:
                if unused := gpu_check.unused(settings, self._facts, reports):
                    self.state.record(events.Note(unused, is_warning=True))
                schedule = framework_of(settings).schedule
                self._policy = POLICIES[schedule](self.state, self._past)
                self._policy.start()
            except Refused as error:
                self._finish(events.Outcome("failed", events.Failure("setup", str(error))))

    def _lose(self, node: str, what: str) -> None:
        if self.state.nodes.standing(node) is not Standing.LOST:
            last_heard = self.state.nodes.lose(node)
            self._fail(
                Suspect(
                    self.state.now if last_heard is None else last_heard, node_failure(node, what)
                )
            )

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
            uses = tuple(use for report in self._gpus.values() for use in report.uses)
            self.state.record(events.GpuReport(uses))
            self.state.record(outcome)
            self.state.orders.append((self.state.nodes.names, messages.Finish()))
