"""Reserves a TCP port by binding it without listening, and tells whether one is in use."""

import contextlib
import functools
import itertools
import socket

_LISTENING = "0A"


@functools.cache
def _family() -> socket.AddressFamily:
    """Choose as gRPC does, since a port's guard covers only the sockets of its own family."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        return socket.AF_INET6
    return socket.AF_INET


def hold(port: int, *, despite_time_wait: bool = False) -> socket.socket | None:
    """Return a socket that is bound to the port, or None if the port is in use."""
    holder = socket.socket(_family())
    if holder.family == socket.AF_INET6:
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, despite_time_wait)
        holder.bind(("", port))
    except OSError:
        holder.close()
        return None
    # This lets a server that sets SO_REUSEADDR bind too, as long as `holder` does not listen.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def is_free(port: int) -> bool:
    holder = hold(port)
    if holder:
        holder.close()
    return holder is not None


def count_listeners(port: int) -> int:
    """Return how many sockets listen on a port, without connecting to it."""
    count = 0
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table, encoding="ascii") as file:
            rows = map(str.split, itertools.islice(file, 1, None))
            # The listening sockets come first.
            listening = itertools.takewhile(lambda row: row[3] == _LISTENING, rows)
            count += sum(row[1].endswith(f":{port:04X}") for row in listening)
    return count
