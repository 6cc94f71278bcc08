"""Reserves TCP ports for a node's tasks, so that no other job takes them first."""

import socket
from collections.abc import Sequence

from psboot.base.errors import Refused
from psboot.base.ports import count_listeners, hold
from psboot.plan.layout import PortRequest

_FIRST_EXTRA_PORT = 7300


class Ports:
    """The ports of one node's slots, and some `extra` ones. They are held until the agent exits."""

    def __init__(self, requests: Sequence[PortRequest], extra: int = 0) -> None:
        self._requests = requests
        self._claims: list[socket.socket] = []
        self._holders: dict[int, socket.socket] = {}
        exact = {request: self._reserve_exact(request) for request in requests if request.flag}
        self.numbers = tuple(
            exact.get(request) or self._reserve_first_free(request.port) for request in requests
        )
        self.extra = tuple(self._reserve_first_free(_FIRST_EXTRA_PORT) for _ in range(extra))

    def holder(self, slot: int) -> socket.socket:
        return self._holders[self.numbers[slot]]

    def has_server(self, slot: int) -> bool:
        """Tell whether anything but the slot's own holder listens on its port."""
        is_guarded = self.holder(slot).getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return count_listeners(self.numbers[slot]) > is_guarded

    def hand_over(self, slot: int) -> None:
        """Unbind a port for a server that may not set SO_REUSEADDR. Other agents still avoid it."""
        # A sweep's service starts again on the port that it already has.
        if holder := self._holders.pop(self.numbers[slot], None):
            holder.close()

    def renew(self, *, first_too: bool) -> None:
        """Move the slots whose ports were handed over to ports that no earlier attempt used.

        `first_too` also moves the first slot, unless a flag fixes its port.
        """
        moves_first = first_too and not self._requests[0].flag
        self.numbers = tuple(
            self._reserve_first_free(port)
            if port not in self._holders or (slot == 0 and moves_first)
            else port
            for slot, port in enumerate(self.numbers)
        )

    def _reserve_exact(self, request: PortRequest) -> int:
        if not self._reserve(request.port, despite_time_wait=True):
            raise Refused(
                f"port {request.port} is in use. Choose another {request.flag}, or leave it unset."
            )
        return request.port

    def _reserve_first_free(self, first: int) -> int:
        for port in range(first, 65536):
            if self._reserve(port):
                return port
        raise Refused(f"no port from {first} up is free")

    def _reserve(self, port: int, *, despite_time_wait: bool = False) -> bool:
        # With SO_REUSEADDR, bind succeeds even on a port that another agent has reserved.
        # So agents also claim an abstract Unix socket that is named after the port.
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0psboot-port-{port}")
            holder = hold(port, despite_time_wait=despite_time_wait)
        except OSError:
            holder = None
        if holder is None:
            claim.close()
            return False
        self._claims.append(claim)
        self._holders[port] = holder
        return True
