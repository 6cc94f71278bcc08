"""The supervisor's state machine: what the agents and srun print goes in, and actions come out.

The coordinator runs the job. The supervisor steps in when the coordinator cannot: it notices the
coordinator's loss, makes sure that the agents end, and decides the last event. It does no I/O.
"""

import enum
import math
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from psboot.base.clock import Clock
from psboot.coordinator.shared.blame import agent_ended, node_failure
from psboot.lifecycle.conclusion import Ending, conclude
from psboot.lifecycle.scheduler import NO_ANSWER, JobPhase, JobState, Notice, Obstacle, StopState
from psboot.protocol import events
from psboot.protocol.agent_lines import NOTE_PREFIX, AgentLine, parse_agent_line
from psboot.protocol.messages import AgentGone, Interrupt
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

TICK_SECONDS = 0.25
# What the agents get beyond the grace, to clean up and exit.
_LEAVE_SECONDS = 60
# What srun gets to exit by itself, and again once it has been told to.
_SRUN_SECONDS = 2
# What the coordinator gets to speak again after Slurm has resumed its job.
_RESUMING_SECONDS = 5


class Command(enum.Enum):
    """What the supervisor wants done, beside logging an event or instructing the coordinator."""

    QUERY_JOB = enum.auto()  # Ask the scheduler about the job, and answer with `take_job_state`.
    SIGNAL_AGENTS = enum.auto()
    KILL_AGENTS = enum.auto()
    ABANDON_AGENTS = enum.auto()


Action = events.Record | Interrupt | AgentGone | Command


class Supervisor:
    """Follows one launch. The caller carries out `actions` and clears them, after every call.

    A record among the actions is already in `view`, and has yet to be logged and shown.
    """

    def __init__(
        self,
        settings: Settings,
        view: RunView,
        now: float,
        make_record: Callable[[events.Event], events.Record],
    ) -> None:
        self.view = view
        self.actions: list[Action] = []
        # These are filled in as srun and the agents tell them.
        self.job_id = self.step = self.first_node = ""
        self.greeted: set[str] = set()
        self.has_abandoned = False
        self._settings, self._make_record = settings, make_record
        self._clock = Clock(now, 2 * TICK_SECONDS)
        self._problems: deque[Notice] = deque(maxlen=20)
        self._departed: set[str] = set()
        # The losses that came before any agent had said which node is the first.
        self._early_losses: list[AgentGone] = []
        self._has_launched = self._has_killed = False
        self._coordinator_failure: events.Failure | None = None
        self._given_up: events.GivenUp | None = None
        self._silent_at = self._kill_at = self._abandon_at = math.inf
        self._suspended_at = ""
        # The live records with the latest time. Times are rounded, so there can be several.
        self._latest: list[events.Record] = []
        # The records that came from the log before they came over the live stream.
        self._read_ahead: list[events.Record] = []

    @property
    def outcome(self) -> events.Outcome | None:
        return self.view.launch.outcome if self._has_launched and self.view.launch else None

    @property
    def has_verdict(self) -> bool:
        """Tell whether the coordinator has given its outcome, or is known to be lost."""
        return bool(self.outcome or self._coordinator_failure)

    @property
    def has_met_outage(self) -> bool:
        """Tell whether srun has started no agent because it could not reach the controller."""
        is_untouched = not (self.greeted or self.view.interrupted)
        return is_untouched and any(notice.is_outage for notice in self._problems)

    def give_up(self, obstacle: Obstacle) -> None:
        """Give up a job that is still pending, and fail the run for that reason."""
        self._coordinator_failure = events.Failure("setup", obstacle.reason)
        self._given_up = obstacle.kind
        self._kill_within(0)

    def record(self, event: events.Event) -> None:
        self.actions.append(record := self._make_record(event))
        self.view.apply(record)

    def stop(self, why: events.Interrupted, grace: float | None = None) -> None:
        """Begin an orderly stop. `grace` takes the place of --grace."""
        self.record(why)
        self.actions.append(Interrupt("cancel", grace, is_deadline=why.state != "cancelled"))
        patience = (grace or self._settings.grace) + _LEAVE_SECONDS
        self._kill_within(patience if self._has_launched else 0)

    def kill(self) -> None:
        self.actions.append(Interrupt("kill"))
        self._kill_within(_SRUN_SECONDS)

    def abandon(self) -> None:
        """Stop waiting for the agents, as when this node is cut off and cannot reach them."""
        self.has_abandoned = True
        self.actions.append(Command.ABANDON_AGENTS)

    def set_time(self, now: float) -> None:
        """Take the monotonic time, which must come at least every TICK_SECONDS."""
        self._clock.advance(now)

    def tick(self, *, is_input_drained: bool) -> None:
        """Check the deadlines. While input is unread, silence may be of our own making."""
        clock = self._clock
        if is_input_drained and clock.has_passed(self._silent_at):
            self._silent_at = clock.now + self._settings.node_timeout
            self.actions.append(Command.QUERY_JOB)
        if self.has_verdict:
            self._kill_within(self._seconds_to_wait_for_agents())
        if clock.now >= self._kill_at and not self._has_killed:
            self._has_killed, self._abandon_at = True, clock.now + _SRUN_SECONDS
            self.actions.append(Command.KILL_AGENTS)
        elif clock.now > self._abandon_at and not self.has_abandoned:
            self.abandon()

    def take_job_state(self, job: JobState) -> None:
        """Give up on a silent coordinator, unless its job is suspended or has just been resumed."""
        settings = self._settings
        if job.is_known:
            before, self._suspended_at = self._suspended_at, job.suspended_at
            if job.phase is JobPhase.SUSPENDED or before != job.suspended_at:
                self._silent_at += _RESUMING_SECONDS
                return
        what = f"was lost: it was silent for {settings.node_timeout:g} s"
        if not self._has_launched:
            what = f"did not join within {settings.ready_timeout:g} s"
        self._lose_coordinator(self.first_node, what)

    def take_live_record(self, record: events.Record) -> bool:
        """Take a record of the live stream. Returns False if the log has given it already."""
        self._has_launched = True
        self._latest = [*(other for other in self._latest if other.time == record.time), record]
        if is_new := record not in self._read_ahead:
            self.view.apply(record)
        else:
            self._read_ahead.remove(record)
        if isinstance(record.event, events.Launched):
            self._learn_first_node(record.event.nodes[0])
        timeout = math.inf if self.has_verdict else self._settings.node_timeout
        self._silent_at = self._clock.now + timeout
        return is_new

    def take_logged_record(self, record: events.Record) -> bool:
        """Take a cancel, a decision, or what the live stream missed. Returns whether to show it."""
        if isinstance(record.event, events.Interrupted) and record.event.by == "user":
            self.view.apply(record)
            return False
        if record.turn is not None:
            counts = record.turn >= self.view.turn
            self.view.apply(record)
            return counts
        is_later = not self._latest or record.time >= self._latest[0].time
        is_missed = bool(record.launch) and is_later and record not in self._latest
        if is_missed and not self.has_verdict:
            self.view.apply(record)
            self._read_ahead.append(record)
            self._has_launched = True
            return True
        return False

    def take_text(self, text: str, notice_of: Callable[[str], Notice]) -> None:
        """Take a line that is no record: an agent's greeting or note, or the scheduler's."""
        if agent_line := parse_agent_line(text):
            self._take_agent_line(agent_line)
        elif text.startswith(NOTE_PREFIX):
            self.record(events.Note(text.removeprefix(NOTE_PREFIX)))
        else:
            self._take_notice(notice_of(text))

    def take_agent_exit(self, node: str, how: str) -> None:
        if node not in self._departed and not self._has_killed:
            self._take_loss(AgentGone(node, how))

    def conclude(self, job: JobState) -> Ending:
        """Return how the launch has ended, once all its agents have."""
        # No agent ever ran. srun reports the nodes in any order, and the first is to be named.
        for loss in sorted(self._early_losses, key=lambda loss: loss.node):
            if loss.is_down:
                self._end_for_down_node(loss.node)
            else:
                self._lose_coordinator(loss.node, agent_ended(loss.how, had_joined=False))
        # After we have killed the agents, Slurm's "cancelled" is only the result of that.
        job = NO_ANSWER if self._has_killed else job
        ending = conclude(self.view, job, self._coordinator_failure, self._problems)
        return replace(ending, given_up=self._given_up or ending.given_up)

    def _take_notice(self, notice: Notice) -> None:
        self.job_id = self.job_id or notice.job_id
        for node in notice.down_nodes:
            self._take_loss(AgentGone(node, "", is_down=True))
        if notice.note:
            self.record(events.Note(notice.note))
        if notice.problem and not self._has_killed:
            self._problems.append(notice)
            for node, how in notice.exits:
                self.take_agent_exit(node, how)
            if notice.stop and (self.job_id or not notice.is_revoked):
                self._take_stop_by_slurm(notice.stop, is_revoked=notice.is_revoked)

    def _take_agent_line(self, line: AgentLine) -> None:
        if line.word == "bye":
            self._departed.add(line.node)
            return
        if not self.greeted and not self._has_launched:
            self._silent_at = self._clock.now + self._settings.ready_timeout + _SRUN_SECONDS
        self.greeted.add(line.node)
        self.job_id, self.step = self.job_id or line.job_id, line.step
        self._learn_first_node(line.first_node)

    def _learn_first_node(self, node: str) -> None:
        self.first_node = node
        losses, self._early_losses = self._early_losses, []
        for loss in losses:
            self._take_loss(loss)

    def _take_loss(self, loss: AgentGone) -> None:
        is_fatal = not self._settings.survives_node_loss or loss.node == self.first_node
        if loss.is_down and is_fatal:
            self._end_for_down_node(loss.node)
        elif not self.first_node:
            self._early_losses.append(loss)
        elif loss.node not in self._departed:
            self._departed.add(loss.node)
            if loss.node != self.first_node:
                self.actions.append(loss)
            else:
                what = agent_ended(loss.how, had_joined=self._has_launched)
                self._lose_coordinator(loss.node, what)

    def _end_for_down_node(self, node: str) -> None:
        seen = self.view.interrupted
        # salloc's message of a revoked job can overtake the message of its cause.
        if seen is None or (
            seen.by == "slurm" and seen.state in ("failed", "cancelled") and not seen.node
        ):
            self.record(events.Interrupted("failed", by="slurm", node=node))
            self.actions.append(Interrupt("signal"))

    def _take_stop_by_slurm(self, state: StopState, *, is_revoked: bool) -> None:
        # In a job that survives the loss of a node, this comes only from the node that failed.
        is_one_node = state == "failed" and self._settings.survives_node_loss
        # salloc calls the ordinary end of a heterogeneous job a revocation.
        is_over = self.outcome and (self.outcome.state == "succeeded" or is_revoked)
        if not (is_one_node or is_over or self.view.interrupted):
            self.record(events.Interrupted(state, by="slurm"))
            self.actions.append(Interrupt("signal"))

    def _lose_coordinator(self, node: str, what: str) -> None:
        self._silent_at = math.inf
        if not self.has_verdict:
            self._coordinator_failure = node_failure(node, what)
        if self._has_launched:
            self.actions.append(Command.SIGNAL_AGENTS)

    def _seconds_to_wait_for_agents(self) -> float:
        """Wait only for the agents that can still answer: srun would wait for ever on the rest."""
        view, outcome = self.view, self.outcome
        failure = self._coordinator_failure or (outcome.failure if outcome else None)
        lost = failure.node if failure and failure.kind == "node" else None
        lost = (view.interrupted and view.interrupted.node) or lost
        launch = view.launch if self._has_launched else None
        reachable = (launch.gpu_counts.keys() - launch.left if launch else set()) - {lost}
        # The first node may have been evicted for its GPUs, and still has the log to finish.
        if outcome and not (lost == self.first_node and view.interrupted):
            reachable.add(self.first_node)
        if reachable & self.greeted - self._departed:
            return self._settings.grace + _LEAVE_SECONDS
        nodes = len(launch.event.nodes) if launch else self._settings.all_nodes
        if len(self._departed) < nodes or (launch and launch.left):
            return 0.5
        return 5 * _SRUN_SECONDS

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, self._clock.now + seconds)
