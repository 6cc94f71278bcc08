"""Waiting until no process of an attempt is left on the nodes."""

from collections.abc import Iterable

from msgspec.structs import replace

from psboot.coordinator.shared.blame import Suspect, node_failure
from psboot.coordinator.shared.state import KILL_SECONDS, SharedState
from psboot.protocol import messages


class NodeCleanup:
    """Orders nodes to kill whatever an attempt has left, and collects their answers."""

    def __init__(self, state: SharedState, attempt: int, nodes: Iterable[str]) -> None:
        self._state, self._attempt = state, attempt
        self._deadline = state.now + KILL_SECONDS
        self._waiting = {node for node in nodes if node in state.nodes.heard}
        state.orders.append((sorted(self._waiting), messages.Clear(attempt)))

    @property
    def is_complete(self) -> bool:
        return not self._waiting

    def cleared(self, node: str, message: messages.Cleared) -> None:
        if message.attempt == self._attempt:
            self._waiting.discard(node)
            reports = self._state.nodes.reports
            reports[node] = replace(reports[node], ports=message.ports)

    def forget_lost_nodes(self) -> None:
        self._waiting &= self._state.nodes.heard.keys()

    def overdue_node(self) -> Suspect | None:
        """Stop waiting for one node that has missed the deadline, and return its failure."""
        if not (self._waiting and self._state.clock.has_passed(self._deadline)):
            return None
        node = min(self._waiting)
        self._waiting.remove(node)
        what = "has processes that outlast SIGKILL, perhaps in a driver or on a disk"
        return Suspect(self._state.now, node_failure(node, what))
