"""Several streams over one ssh session, as frames.

`psboot install` runs this on a login node that has only the standard library.
"""

import contextlib
import enum
import json
import os
import select
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

# The login node's psboot prints this and its version, and then sends only frames.
GREETING = b"psboot answers as version "
CHUNK = 256 * 1024
HEARTBEAT_SECONDS = 2
# Either side gives up after this much silence, since a sleeping laptop closes no connection.
SILENCE_SECONDS = 45.0
_HEADER, _LENGTH = struct.Struct("!BI"), struct.Struct("!I")
_MAX_MESSAGE_BYTES = 1024**3


class Frame(enum.IntEnum):
    """What a frame carries. An empty frame of a stream ends that stream."""

    INPUT, OUTPUT, ERRORS = 0, 1, 2
    # The stream of a `Channel`.
    DATA = 3
    # The laptop's terminal: in the first frame, and again whenever its size changes.
    TERMINAL = 4
    INTERRUPT = 5
    # Nobody reads the stream that the frame names any more.
    UNREAD = 6
    HEARTBEAT = 7
    EXIT = 8


class Link:
    """One end of the session. Any thread may send."""

    def __init__(self, reader: int, writer: int) -> None:
        self.patience = SILENCE_SECONDS
        self._reader, self._writer = reader, writer
        self._lock = threading.Lock()

    def send(self, kind: Frame, payload: bytes = b"") -> bool:
        """Send a frame. Returns False if the other end is gone."""
        with self._lock:
            return write_all(self._writer, _HEADER.pack(kind, len(payload)) + payload)

    def forward(self, descriptor: int, kind: Frame) -> None:
        """Send all that comes from a descriptor."""
        while (chunk := read_some(descriptor)) and self.send(kind, chunk):
            pass
        self.send(kind)

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield what comes, until the other end has closed or is silent."""
        with contextlib.suppress(EOFError):
            while True:
                kind, length = _HEADER.unpack(self._read(_HEADER.size))
                if length > CHUNK:
                    return
                yield kind, self._read(length)

    def _read(self, length: int) -> bytes:
        data, silence = b"", 0.0
        while len(data) < length:
            if select.select([self._reader], [], [], HEARTBEAT_SECONDS)[0]:
                if not (more := read_some(self._reader, length - len(data))):
                    raise EOFError
                data, silence = data + more, 0
            elif (silence := silence + HEARTBEAT_SECONDS) > self.patience:
                raise EOFError
        return data


class Channel:
    """Whole messages between the two psboots. Both directions raise EOFError once it has ended."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._reader = end, end.makefile("rb", CHUNK)

    def send(self, message: object) -> None:
        self.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.receive_bytes())

    def send_bytes(self, data: bytes) -> None:
        try:
            self._end.sendall(_LENGTH.pack(len(data)) + data)
        except OSError:
            raise EOFError from None

    def receive_bytes(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def close(self) -> None:
        self._reader.close()
        self._end.close()

    def _read(self, length: int) -> bytes:
        with contextlib.suppress(ConnectionError):
            if length <= _MAX_MESSAGE_BYTES and len(data := self._reader.read(length)) == length:
                return data
        raise EOFError


def read_some(descriptor: int, most: int = CHUNK) -> bytes:
    """Read what is there. A terminal that has closed gives an error, which counts as the end."""
    try:
        return os.read(descriptor, most)
    except OSError:
        return b""


def write_all(descriptor: int, data: bytes) -> bool:
    """Write all bytes. Returns False if the reader is gone."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True
