"""The nodes as the coordinator knows them, and what it has decided to tell them."""

from collections.abc import Sequence
from typing import Protocol

from psboot.coordinator.blame import Suspect
from psboot.plan.tasks import NodeReport
from psboot.protocol.events import Event, Outcome
from psboot.protocol.messages import Message, Order
from psboot.spec.settings import Settings

# How long past the grace a node may take to get rid of its tasks.
CLEAR_SECONDS = 30


class Crew:
    """State shared by the coordinator and its policy. Decisions pile up until they are taken."""

    def __init__(self, settings: Settings, names: Sequence[str], now: float) -> None:
        self.settings = settings
        self.names = names
        self.now = now
        self.reports: dict[str, NodeReport] = {}
        # When each node that has joined and is not lost was last heard.
        self.heard: dict[str, float] = {}
        self.orders: list[tuple[Sequence[str], Order]] = []
        self.events: list[Event] = []
        self._clock_offsets: dict[str, float] = {}

    def send(self, node: str, order: Order) -> None:
        self.orders.append(((node,), order))

    def broadcast(self, order: Order) -> None:
        self.orders.append((tuple(self.heard), order))

    def record(self, event: Event) -> None:
        self.events.append(event)

    def ordered_reports(self) -> list[NodeReport]:
        return [self.reports[name] for name in self.names]

    def compare_clocks(self, node: str, sent: float) -> None:
        """Learn a node's clock: the quickest message so far had the least delay."""
        offset = self.now - sent
        self._clock_offsets[node] = min(offset, self._clock_offsets.get(node, offset))

    def own_time(self, node: str, time: float) -> float:
        return time + self._clock_offsets.get(node, self.now - time)

    def is_overdue(self, node: str) -> bool:
        return self.now - self.heard[node] > 2 * self.settings.heartbeat_interval

    def is_hung(self, last_active: float) -> bool:
        # Activity is reported with the next heartbeat, so allow for two of those.
        limit, interval = self.settings.hang_timeout, self.settings.heartbeat_interval
        return limit is not None and self.now - last_active > limit + 2 * interval


class Policy(Protocol):
    """Decides what runs where, once all nodes have joined."""

    outcome: Outcome | None

    def start(self) -> None: ...
    def receive(self, node: str, message: Message) -> None: ...
    def tick(self) -> None: ...
    def excuse(self, seconds: float) -> None:
        """Move all deadlines: the coordinator itself stood still for so long."""

    def interrupt(self, cause: str) -> None: ...
    def fail(self, suspect: Suspect) -> None:
        """End for a reason that no restart can mend."""
