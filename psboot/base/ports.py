"""Holding a TCP port without listening on it."""

import socket


def hold(port: int, *, despite_time_wait: bool = False) -> socket.socket | None:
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
    # From here on a server that sets SO_REUSEADDR may bind too, as long as we do not listen.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder


def is_free(port: int) -> bool:
    holder = hold(port)
    if holder:
        holder.close()
    return holder is not None
