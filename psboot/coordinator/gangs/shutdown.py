"""Ending an attempt on all nodes: drivers first, then their servers and whatever is left."""

import math

from msgspec.structs import replace

from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.state import CLEAR_SECONDS, SharedState
from psboot.protocol import messages
from psboot.protocol.events import Failure

# How long a slow node may keep the others from saving their stacks.
FREEZE_SECONDS = 5


class Shutdown:
    """The steps of one attempt's end, each with a deadline."""

    def __init__(self, state: SharedState, attempt: int) -> None:
        self.begun = False
        self.deadline = math.inf
        self._state = state
        self._attempt = attempt
        self._unfrozen: set[str] = set()
        self._uncleared: set[str] | None = None

    @property
    def complete(self) -> bool:
        return self._uncleared is not None and not self._uncleared

    def begin(self) -> None:
        if not self.begun:
            self._end_tasks(messages.Stop("", self._state.grace, self._state.is_deadline))

    def begin_with_stacks(self) -> None:
        """Freeze all tasks first: the death of one would wake those that wait for it."""
        self.begun, self.deadline = True, self._state.now + FREEZE_SECONDS
        self._unfrozen = set(self._state.nodes.heard)
        self._state.broadcast(messages.Freeze(self._attempt))

    def frozen(self, node: str) -> None:
        if self._unfrozen == {node}:
            self._end_tasks(messages.Dump())
        self._unfrozen.discard(node)

    def clear(self) -> None:
        if self._uncleared is None:
            self._unfrozen.clear()
            self.begun, self.deadline = True, self._state.now + CLEAR_SECONDS
            self._uncleared = set(self._state.nodes.heard)
            self._state.broadcast(messages.Clear(self._attempt))

    def cleared(self, node: str, message: messages.Cleared) -> None:
        if self._uncleared and message.attempt == self._attempt:
            self._uncleared.discard(node)
            self._state.nodes.reports[node] = replace(
                self._state.nodes.reports[node], ports=message.ports
            )

    def forget_lost_nodes(self) -> None:
        if self._uncleared:
            self._uncleared &= self._state.nodes.heard.keys()

    def tick(self) -> Suspect | None:
        """Move on after a deadline. Returns a node whose processes would not die."""
        if not self._state.clock.has_passed(self.deadline):
            return None
        if self._unfrozen:
            self._end_tasks(messages.Dump())
            return None
        if not self._uncleared:
            self.clear()
            return None
        node = min(self._uncleared)
        self._uncleared.remove(node)
        reason = f"node {node} has processes that outlast SIGKILL, perhaps in a driver or on a disk"
        return Suspect(self._state.now, Failure("node", reason, node))

    def _end_tasks(self, order: messages.Stop | messages.Dump) -> None:
        self.begun = True
        self.deadline = self._state.now + self._state.grace + CLEAR_SECONDS
        self._unfrozen.clear()
        self._state.broadcast(order)
