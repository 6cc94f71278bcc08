"""The state that the coordinator shares with its policy, and the interface of a policy."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Protocol

from psboot.base.clock import Clock
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.membership import Membership, NodeState
from psboot.plan.tasks import Checkpoints
from psboot.protocol.calls import ToCaller
from psboot.protocol.events import Baseline, Event, Failure, Outcome, Progress
from psboot.protocol.messages import Clear, Finish, Message, Order
from psboot.spec.settings import Settings

TICK_SECONDS = 0.5
# A failure after this many seconds does not count as part of a crash loop.
QUICK_SECONDS = 60


def backoff_seconds(failures_in_a_row: int, most: float = 30) -> float:
    """Return 0 after the first failure, and then 1, 2, 4 and so on."""
    return 0 if failures_in_a_row < 2 else min(most, 2.0 ** min(failures_in_a_row - 2, 16))


# How long a node may take to kill its tasks.
KILL_SECONDS = 30
# How long Slurm's signal to a whole job may take to reach every process.
SIGNAL_SPREAD_SECONDS = 2
_DYING_SECONDS = 2
# A node's start-up delays its first messages, which makes its clock seem to be behind.
_FIRST_MESSAGES, _FIRST_DELAY_SECONDS = 5, 0.25


class SharedState:
    """The clock, the nodes, and the orders and events that the runtime has yet to collect."""

    def __init__(self, settings: Settings, names: Sequence[str], now: float) -> None:
        self.settings = settings
        self.nodes = Membership(settings, names)
        self.clock = Clock(now, 2 * TICK_SECONDS)
        self.grace = settings.grace
        # A stop from outside has begun.
        self.is_interrupted = self.is_deadline = False
        # What the next attempt could resume from, as the first node has found it.
        self.checkpoints = Checkpoints()
        # The lost nodes on which tasks may still run, and the time by which those must be dead.
        self.maybe_writing: dict[str, float] = {}
        self.orders: list[tuple[Sequence[str], Order]] = []
        self.events: list[Event] = []
        # What is known of the training, under "", or of each trial's under its name.
        self.baselines: dict[str, Baseline] = defaultdict(Baseline)
        self.new_progress: list[Progress] = []
        self.to_caller: list[ToCaller] = []
        self._clock_offsets: dict[str, float] = {}
        self._comparisons: Counter[str] = Counter()

    @property
    def now(self) -> float:
        return self.clock.now

    def send(self, node: str, order: Order) -> None:
        self.orders.append(((node,), order))

    def broadcast(self, order: Order) -> None:
        self.orders.append((tuple(self.nodes.heard), order))

    def record(self, event: Event) -> None:
        self.events.append(event)

    def try_evict(self, failure: Failure) -> bool:
        """Take a failed node out of the run, if the run can do without it."""
        node, nodes = failure.node or "", self.nodes
        is_lost = nodes.state_of(node) is NodeState.LOST
        if is_lost and node == nodes.names[0]:
            return False
        if nodes.has_a_place(node):
            left = None if self.is_interrupted else nodes.take_out(node, failure)
            if left is None:
                return False
            self.record(left)
        if is_lost:  # If the node can hear this, its tasks die at once.
            self.send(node, Clear(-1) if node in self.maybe_writing else Finish())
        return True

    def expect_cut_off(self, node: str, last_heard: float) -> None:
        """Allow for a lost node that still runs, and can still reach the storage.

        Its agent notices the silence, gives its tasks the grace, and then kills them.
        """
        settings = self.settings
        noticing = settings.node_timeout + 2 * settings.heartbeat_interval
        self.maybe_writing[node] = last_heard + noticing + settings.grace + _DYING_SECONDS

    def know_stopped(self, node: str) -> None:
        if self.maybe_writing.pop(node, None):
            self.send(node, Finish())

    def try_evict_stuck(self, failure: Failure) -> bool:
        """Count a node whose processes will not die as lost, if the run can do without it."""
        if failure.node == self.nodes.names[0] or not self.try_evict(failure):
            return False
        self.nodes.lose(failure.node or "")
        self.send(failure.node or "", Finish())
        return True

    def compare_clocks(self, node: str, sent: float) -> None:
        """Estimate the offset of a node's clock from its least delayed message so far."""
        offset = self.clock.real - sent
        self._comparisons[node] += 1
        self._clock_offsets[node] = min(offset, self._clock_offsets.get(node, offset))

    def coordinator_time(self, node: str, time: float) -> float:
        """Convert a time on a node's clock to the coordinator's clock."""
        offset = self._clock_offsets.get(node, self.clock.real - time)
        shared = self._clock_offsets.get(self.nodes.names[0], offset)
        is_unproven = self._comparisons[node] < _FIRST_MESSAGES
        is_synchronized = is_unproven and abs(offset - shared) < _FIRST_DELAY_SECONDS
        return self.clock.from_real(time + (shared if is_synchronized else offset))

    def is_overdue(self, node: str) -> bool:
        """Tell whether a node has missed two heartbeats, but does not count as lost yet."""
        return (
            self.now - self.nodes.heard.get(node, self.now) > 2 * self.settings.heartbeat_interval
        )


class Policy(Protocol):
    """Decides what runs where, once all nodes have joined."""

    outcome: Outcome | None

    def start(self) -> None: ...
    def receive(self, node: str, message: Message) -> None: ...
    def tick(self) -> None: ...
    def interrupt(self, cause: str) -> None: ...
    def restart(self) -> None:
        """Start the tasks again, for `psboot restart`."""

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:
        """Go on without a node that the membership has taken out."""

    def fail(self, suspect: Suspect) -> None:
        """End the run for a failure that no restart can fix."""
