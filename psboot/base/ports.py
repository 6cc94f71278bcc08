"""Reserves a TCP port by binding it without listening."""

import socket


def hold(port: int, *, despite_time_wait: bool = False) -> socket.socket | None:
    """Return a socket that is bound to the port, or None if the port is in use."""
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = socket.socket(socket.AF_INET)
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
