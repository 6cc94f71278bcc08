"""Lets a Python server bind the task's port although psboot's guard listens there.

TensorFlow's own server needs none of this. It must work in any Python 3, with the standard library
alone.
"""

import os
import socket

_bind = socket.socket.bind


def _bind_beside_guard(self: socket.socket, address: object) -> None:
    is_inet = self.family in (socket.AF_INET, socket.AF_INET6) and isinstance(address, tuple)
    if is_inet and str(address[1]) == os.environ.get("PSBOOT_PORT"):  # type: ignore[index]
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    _bind(self, address)  # type: ignore[arg-type]


def share_the_port() -> None:
    socket.socket.bind = _bind_beside_guard  # type: ignore[assignment]
