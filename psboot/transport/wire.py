"""What the gRPC client and server share: the ports to try, the frame format and redelivery."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator

SERVICE, METHOD = "psboot.Control", "Attach"
MAX_MESSAGE_BYTES = 1024 * 1024
MAX_ORDER_BYTES = 64 * 1024 * 1024
# gRPC's bandwidth probe adds pings to every heartbeat, and a third to an idle agent's work.
QUIET_OPTIONS = (("grpc.http2.bdp_probe", 0), ("grpc.enable_channelz", 0))
# Below Linux's ephemeral range, which starts at 32768.
_PORTS = range(20011, 32000)
# `post_latest` holds payloads back while this many are unacknowledged.
_WINDOW = 32


def candidate_ports(launch: str, allowed: tuple[int, int] | None = None) -> list[int]:
    """Return the ports that the coordinator tries, in order."""
    if allowed:  # A narrow range may be crowded, so try more, and none twice.
        ports, start = range(allowed[0], allowed[1] + 1), zlib.crc32(launch.encode())
        return [ports[(start + index) % len(ports)] for index in range(min(len(ports), 16))]
    return [_PORTS[zlib.crc32(f"{index} {launch}".encode()) % len(_PORTS)] for index in range(6)]


class Mailbox:
    """Delivers payloads once and in order, over any number of connections.

    A frame is "NUMBER ACK payload". Number 0 marks a frame that need not survive a reconnect.
    """

    def __init__(self) -> None:
        self._unacknowledged: deque[bytes] = deque()
        self._acknowledged = 0
        self._received = self._confirmed = 0
        self._latest: dict[str, bytes] = {}
        self._beat: bytes | None = None
        self._wake = asyncio.Event()

    def post(self, payload: bytes) -> None:
        self._release_latest()
        self._unacknowledged.append(payload)
        self._wake.set()

    def post_latest(self, key: str, payload: bytes) -> None:
        """Post a payload that a later one with the same key may replace while it waits."""
        self._latest[key] = payload
        if len(self._unacknowledged) < _WINDOW:
            self._release_latest()

    def _release_latest(self) -> None:
        if self._latest:
            self._unacknowledged += self._latest.values()
            self._latest.clear()
            self._wake.set()

    def beat(self, payload: bytes = b"") -> None:
        """Send an unnumbered frame, replacing one that is still waiting."""
        self._beat = payload
        self._wake.set()

    def frame(self, number: int, payload: bytes) -> bytes:
        self._confirmed = self._received
        return b"%d %d %b" % (number, self._received, payload)

    def accept(self, frame: bytes) -> bytes:
        """Return a received frame's payload, or b"" for a duplicate. Raises ValueError."""
        number, acknowledged, payload = split_frame(frame)
        while self._acknowledged < acknowledged and self._unacknowledged:
            self._unacknowledged.popleft()
            self._acknowledged += 1
        if len(self._unacknowledged) < _WINDOW:
            self._release_latest()
        if number == self._received + 1:
            self._received = number
            if number - self._confirmed >= _WINDOW // 2 and self._beat is None:
                self.beat()
            return payload
        return b"" if number else payload

    async def frames(self) -> AsyncIterator[bytes]:
        """Yield the frames to send on a new connection, and end the previous iterator."""
        self._wake.set()
        wake = self._wake = asyncio.Event()
        sent = 0
        while wake is self._wake:
            sent = max(sent, self._acknowledged)
            # A heartbeat goes first, so that it never waits behind a backlog.
            if self._beat is not None:
                payload, self._beat = self._beat, None
                yield self.frame(0, payload)
            elif sent - self._acknowledged < len(self._unacknowledged):
                sent += 1
                yield self.frame(sent, self._unacknowledged[sent - self._acknowledged - 1])
            else:
                wake.clear()
                await wake.wait()


def split_frame(frame: bytes) -> tuple[int, int, bytes]:
    number, acknowledged, payload = frame.split(b" ", 2)
    return int(number), int(acknowledged), payload
