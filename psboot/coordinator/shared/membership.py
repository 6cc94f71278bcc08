"""The nodes of a run: which hold workers or servers, and which are spare, set aside or lost."""

import enum
import ipaddress
from collections.abc import Sequence

from psboot.plan.layout import NodeAssignment, place_tasks
from psboot.plan.tasks import NodeReport, Task
from psboot.protocol.events import Failure, NodeLeft
from psboot.spec.settings import Settings


class NodeState(enum.Enum):
    """Where a node stands in the run."""

    EXPECTED = enum.auto()
    ACTIVE = enum.auto()
    # Still connected, but given no more work.
    SET_ASIDE = enum.auto()
    LOST = enum.auto()


class Membership:
    """The job's nodes, in Slurm's order. Policies read it, and must expect it to change."""

    def __init__(self, settings: Settings, names: Sequence[str]) -> None:
        self.names = names
        self.reports: dict[str, NodeReport] = {}
        # The time of the last message from each connected node.
        self.heard: dict[str, float] = {}
        # The same for each lost node that had joined.
        self.lost: dict[str, float] = {}
        # A spare takes the list position of the node that it replaces.
        self.workers = list(names[: settings.num_nodes])
        self.spares = list(names[settings.num_nodes : settings.worker_nodes])
        self.servers = list(names[settings.worker_nodes :])
        self._settings = settings
        self._states = dict.fromkeys(names, NodeState.EXPECTED)

    def state_of(self, node: str) -> NodeState:
        return self._states[node]

    def having(self, state: NodeState) -> list[str]:
        return [node for node, current in self._states.items() if current is state]

    def is_usable(self, node: str) -> bool:
        return self._states[node] is NodeState.ACTIVE

    def has_a_place(self, node: str) -> bool:
        return node in self.workers or node in self.servers or node in self.spares

    def is_needed(self, node: str) -> bool:
        """Tell whether the next attempt depends on a node. It does not depend on a spare."""
        return node == self.names[0] or (self.is_usable(node) and node not in self.spares)

    def assigned_reports(self) -> list[NodeReport]:
        return [self.reports[node] for node in (*self.workers, *self.servers)]

    def networks(self) -> tuple[str, ...]:
        """Return the fewest networks that hold exactly the nodes' addresses, those of spares too."""
        addresses = {text for report in self.reports.values() for text in report.addresses}
        ipv4 = (ipaddress.IPv4Network(text) for text in addresses if ":" not in text)
        ipv6 = (ipaddress.IPv6Network(text) for text in addresses if ":" in text)
        collapsed = (*ipaddress.collapse_addresses(ipv4), *ipaddress.collapse_addresses(ipv6))
        return tuple(map(str, collapsed))

    def tasks(self, *, lasting: bool = False) -> list[Task]:
        """Place an attempt's tasks on the current nodes, or with `lasting` those of the whole run."""
        ranks = {node: rank for rank, node in enumerate(self.names)}
        assignment = NodeAssignment(
            [ranks[n] for n in self.workers], [ranks[n] for n in self.servers]
        )
        reports = {ranks[node]: report for node, report in self.reports.items()}
        placed = place_tasks(self._settings, reports, assignment)
        return [task for task in placed if task.own_role.lasts == lasting]

    def join(self, node: str, report: NodeReport, now: float) -> None:
        self.reports[node], self.heard[node] = report, now
        self._states[node] = NodeState.ACTIVE

    def hear(self, node: str, now: float) -> None:
        if node in self.heard:
            self.heard[node] = now
        elif node in self.lost:
            self.lost[node] = now

    def set_aside(self, node: str) -> None:
        if self.is_usable(node):
            self._states[node] = NodeState.SET_ASIDE

    def take_out(self, node: str, why: Failure) -> NodeLeft | None:
        """Replace a node with a spare, or drop it. Returns None if neither is allowed."""
        left = NodeLeft(why, was_spare=node in self.spares)
        group = self.workers if node in self.workers else self.servers
        if left.was_spare:
            self.spares.remove(node)
        elif self.spares:
            group[group.index(node)] = left.spare = self.spares.pop(0)
        elif node in self.workers and len(self.workers) > self._settings.fewest_nodes:
            self.workers.remove(node)
        else:
            return None
        self.set_aside(node)
        left.remaining = len(self.workers)
        return left

    def lose(self, node: str) -> float | None:
        """Mark a node as lost, and return the time of its last message."""
        self._states[node] = NodeState.LOST
        if node in self.heard:
            self.lost[node] = self.heard.pop(node)
        return self.lost.get(node)
