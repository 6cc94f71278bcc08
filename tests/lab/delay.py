"""A ProxyCommand for ssh that delays each direction: `delay.py HOST PORT SECONDS`."""

import os
import queue
import socket
import sys
import threading
import time


def _carry(source, target, seconds):
    chunks = queue.SimpleQueue()

    def read():
        while chunk := os.read(source, 1024 * 1024):
            chunks.put((time.monotonic() + seconds, chunk))
        chunks.put((time.monotonic() + seconds, b""))

    threading.Thread(target=read, daemon=True).start()
    while True:
        due, chunk = chunks.get()
        time.sleep(max(0, due - time.monotonic()))
        if not chunk:
            os._exit(0)
        while chunk:
            chunk = chunk[os.write(target, chunk) :]


if __name__ == "__main__":
    server = socket.create_connection((sys.argv[1], int(sys.argv[2])))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    delay = float(sys.argv[3])
    threading.Thread(target=_carry, args=(0, server.fileno(), delay), daemon=True).start()
    _carry(server.fileno(), 1, delay)
