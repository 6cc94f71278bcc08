"""Which nodes are in the run now."""

import enum
from collections.abc import Sequence

from psboot.plan.tasks import NodeReport


class Standing(enum.Enum):
    """Where a node stands in the run."""

    EXPECTED = enum.auto()
    ACTIVE = enum.auto()
    # In touch, but given no more work.
    SET_ASIDE = enum.auto()
    LOST = enum.auto()


class Membership:
    """The job's nodes, in Slurm's order. Policies read it, and must expect it to change."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.reports: dict[str, NodeReport] = {}
        # When each node that is in touch was last heard.
        self.heard: dict[str, float] = {}
        self._standings = dict.fromkeys(names, Standing.EXPECTED)

    def standing(self, node: str) -> Standing:
        return self._standings[node]

    def having(self, standing: Standing) -> list[str]:
        return [node for node, own in self._standings.items() if own is standing]

    def is_usable(self, node: str) -> bool:
        return self._standings[node] is Standing.ACTIVE

    def usable_reports(self) -> list[NodeReport]:
        return [self.reports[node] for node in self.having(Standing.ACTIVE)]

    def join(self, node: str, report: NodeReport, now: float) -> None:
        self.reports[node], self.heard[node] = report, now
        self._standings[node] = Standing.ACTIVE

    def hear(self, node: str, now: float) -> None:
        if node in self.heard:
            self.heard[node] = now

    def set_aside(self, node: str) -> None:
        if self.is_usable(node):
            self._standings[node] = Standing.SET_ASIDE

    def lose(self, node: str) -> float | None:
        """Give a node up, and return when it was last heard."""
        self._standings[node] = Standing.LOST
        return self.heard.pop(node, None)

    def silent_since(self, time: float) -> list[str]:
        return [node for node, heard in self.heard.items() if heard < time]

    def extend_deadlines(self, seconds: float) -> None:
        self.heard.update({node: heard + seconds for node, heard in self.heard.items()})
