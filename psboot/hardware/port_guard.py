"""Closes the ports of TensorFlow's servers to all hosts but the job's nodes."""

import asyncio
import contextlib
import ipaddress
import re
import socket
import struct
from collections.abc import Callable, Iterable

from psboot.hardware.source_filter import admit_only
from psboot.protocol.events import Note

# This variable makes TensorFlow listen beside the guard.
SHARES_PORT = "TF_GRPC_REUSE_PORT"
_LOOPBACK = ("127.0.0.0/8", "::1")
_MAX_HOSTS_LOGGED = 20
# With this value of SO_LINGER, closing resets a connection, much as a closed port would.
_RESET = struct.pack("ii", 1, 0)


def own_addresses() -> tuple[str, ...]:
    """Return the addresses from which this node may connect to another, on all its networks."""
    texts = []
    with contextlib.suppress(OSError), open("/proc/net/fib_trie", encoding="ascii") as routes:
        texts += re.findall(r"-- (\S+)\n(?: +/.*\n)*? +/32 host LOCAL", routes.read())
    with contextlib.suppress(OSError), open("/proc/net/if_inet6", "rb") as lines:
        texts += [int(line[:32], 16) for line in lines if int(line[:32], 16) > 1]
    addresses = map(ipaddress.ip_address, dict.fromkeys(texts))
    return tuple(str(address) for address in addresses if not address.is_loopback)


class PortGuard:
    """Listens on each port before its server does, and takes the connections of other hosts."""

    def __init__(self, send: Callable[[Note], object]) -> None:
        self._send = send
        self._refused: set[str] = set()
        self._guarded: set[socket.socket] = set()
        self.admit(())

    def admit(self, networks: Iterable[str]) -> None:
        """Take the networks of the job's nodes. Call it before the first port is closed."""
        self._admitted = list(map(ipaddress.ip_network, (*_LOOPBACK, *networks)))

    def close_port(self, holder: socket.socket) -> None:
        """Guard the port that `holder` is bound to, until the agent exits, or warn that it cannot."""
        if holder in self._guarded:
            return
        self._guarded.add(holder)
        try:
            # Try on another socket first, since a listener without the program would take
            # connections away from the server.
            with socket.create_server(("127.0.0.1", 0), reuse_port=True) as trial:
                admit_only(trial, self._admitted)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            holder.listen()
            admit_only(holder, self._admitted)
        except OSError as error:
            with contextlib.suppress(OSError):
                holder.shutdown(socket.SHUT_RD)  # It stops listening, and keeps the port.
            text = (
                "warning: TensorFlow's ports are open to every host, and whoever reaches one can "
                f"run code as you: this kernel cannot close them ({error.strerror or error})"
            )
            self._send(Note(text, is_warning=True))
        else:
            holder.setblocking(False)  # noqa: FBT003
            asyncio.get_running_loop().add_reader(holder, self._refuse, holder)

    def _refuse(self, holder: socket.socket) -> None:
        """Reset one connection. The job's own come here too, while the server is not listening."""
        try:
            connection, (host, *_) = holder.accept()
        except OSError:
            return
        with connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        host = re.sub(r"^::ffff:(?=.*\.)", "", host)
        address = ipaddress.ip_address(host)
        is_stranger = not any(address in network for network in self._admitted)
        if is_stranger and host not in self._refused and len(self._refused) < _MAX_HOSTS_LOGGED:
            self._refused.add(host)
            self._send(Note(f"refused {host}: TensorFlow's ports take only the job's nodes"))
