"""Ending an attempt on all nodes: drivers first, then their servers and whatever is left."""

import math
from dataclasses import replace

from psboot.control import messages
from psboot.control.blame import Suspect
from psboot.control.crew import CLEAR_SECONDS, Crew
from psboot.runs.events import Failure


class Shutdown:
    """The two steps of one attempt's end, each with a deadline."""

    def __init__(self, crew: Crew, attempt: int) -> None:
        self.begun = False
        self.deadline = math.inf
        self._crew = crew
        self._attempt = attempt
        self._uncleared: set[str] | None = None

    @property
    def complete(self) -> bool:
        return self._uncleared is not None and not self._uncleared

    def begin(self, order: messages.Stop | messages.Dump) -> None:
        if not self.begun:
            self.begun = True
            self.deadline = self._crew.now + self._crew.settings.grace + CLEAR_SECONDS
            self._crew.broadcast(order)

    def clear(self) -> None:
        if self._uncleared is None:
            self.begun, self.deadline = True, self._crew.now + CLEAR_SECONDS
            self._uncleared = set(self._crew.heard)
            self._crew.broadcast(messages.Clear(self._attempt))

    def cleared(self, node: str, message: messages.Cleared) -> None:
        if self._uncleared and message.attempt == self._attempt:
            self._uncleared.discard(node)
            self._crew.reports[node] = replace(self._crew.reports[node], ports=message.ports)

    def forget_lost_nodes(self) -> None:
        if self._uncleared:
            self._uncleared &= self._crew.heard.keys()

    def tick(self) -> Suspect | None:
        """Move on after a deadline. Returns a node whose processes would not die."""
        if self._crew.now <= self.deadline:
            return None
        if not self._uncleared:
            self.clear()
            return None
        node = min(self._uncleared)
        self._uncleared.clear()
        reason = f"node {node} has processes that outlast SIGKILL, perhaps in a driver or on a disk"
        return Suspect(self._crew.now, Failure("node", reason, node))
