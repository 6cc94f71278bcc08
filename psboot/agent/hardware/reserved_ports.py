"""Holding ports for the tasks, so that no other job takes them first."""

import socket
from collections.abc import Sequence

from psboot.base.errors import Refused
from psboot.base.ports import hold
from psboot.plan.layout import PortWish


class Ports:
    """The ports of one node's slots. They are held until the agent exits."""

    def __init__(self, wishes: Sequence[PortWish]) -> None:
        self._wishes = wishes
        self._sockets: list[socket.socket] = []
        exact = {wish: self._take_exact(wish) for wish in wishes if wish.flag}
        self.numbers = tuple(exact.get(wish) or self._take_from(wish.port) for wish in wishes)

    def renew_first(self) -> None:
        """Move the first slot to a port that no earlier attempt used, unless it is exact."""
        if not self._wishes[0].flag:
            self.numbers = (self._take_from(self.numbers[0]), *self.numbers[1:])

    def _take_exact(self, wish: PortWish) -> int:
        if not self._take(wish.port, despite_time_wait=True):
            raise Refused(
                f"port {wish.port} is in use. Choose another {wish.flag}, or leave it unset."
            )
        return wish.port

    def _take_from(self, first: int) -> int:
        for port in range(first, 65536):
            if self._take(port):
                return port
        raise Refused(f"no port from {first} up is free")

    def _take(self, port: int, *, despite_time_wait: bool = False) -> bool:
        # A lenient bind succeeds beside another agent's holder, so agents also claim a name.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0psboot-port-{port}")
            holder = hold(port, despite_time_wait=despite_time_wait)
        except OSError:
            holder = None
        if holder is None:
            claim.close()
            return False
        self._sockets += [claim, holder]
        return True
