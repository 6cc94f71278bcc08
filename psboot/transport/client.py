"""The agent's gRPC client: finds the coordinator's port, connects, and reconnects."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import grpc

from psboot.base import codec
from psboot.plan.layout import address
from psboot.protocol import messages
from psboot.protocol.events import GpuReport, Output, Vitals
from psboot.transport import credentials, wire

# Without the cap on the back-off, a server that starts late is noticed seconds late.
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    *wire.QUIET_OPTIONS,
)
_DIALS_BEFORE_THE_NEXT_PORT = 3
_REDIAL_MS_PER_NODE = 8
_MAX_CHANNELS = 3


class Client:
    """Sends an agent's messages and receives its orders, and loses none when a connection drops."""

    def __init__(
        self,
        hello: messages.Hello,
        pem: bytes,
        on_order: Callable[[messages.Order], None],
        nodes: int = 1,
    ) -> None:
        # The longest wait between two dials. It grows with the job, to spare a late coordinator.
        wanted_ms = _REDIAL_MS_PER_NODE * nodes
        self._redial_ms = min(max(100, wanted_ms), 1000)
        # gRPC never waits less than 100 ms, so in a small job a few channels take turns to dial.
        self._channel_count = min(max(1, self._redial_ms // wanted_ms), _MAX_CHANNELS)
        self.connected = False
        self.last_heard: float | None = None
        self._hello = hello
        self._on_order = on_order
        self._mailbox = wire.Mailbox()
        key, certificate = credentials.split(pem)
        self._tls = grpc.ssl_channel_credentials(certificate, key, certificate)
        self._session: asyncio.Task[None] | None = None
        self._ports: Sequence[int] = ()

    def send(self, message: messages.Message) -> None:
        if isinstance(message, messages.Sample | GpuReport | Vitals):
            self._mailbox.post_latest(
                getattr(message, "task", type(message).__name__), codec.encode(message)
            )
        elif self.connected or not isinstance(message, Output):
            self._mailbox.post(codec.encode(message))

    def beat(self, heartbeat: messages.Heartbeat) -> None:
        self._mailbox.beat(codec.encode(heartbeat))

    def redial(self) -> None:
        """Drop the connection. After an outage a new one is quicker than TCP's own back-off."""
        if self._session:
            self._session.cancel()

    async def run(self, host: str, ports: Sequence[int]) -> None:
        self._ports = ports
        while True:
            self._session = asyncio.create_task(self._connect_and_exchange(host))
            try:
                await asyncio.wait([self._session])
            finally:
                self._session.cancel()
            if not self._session.cancelled():
                self._session.result()
                await asyncio.sleep(0.1)  # Do not flood a coordinator that refuses this agent.

    async def _connect_and_exchange(self, host: str) -> None:
        channels: list[grpc.aio.Channel] = []
        dials = [
            asyncio.create_task(self._dial(host, port, delay, channels))
            for port, delay in self._first_dials()
        ]
        try:
            port, channel = await next(asyncio.as_completed(dials))
            self._ports = [port]
            for dial in dials:
                dial.cancel()
            await asyncio.gather(*(other.close() for other in channels if other is not channel))
            with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError):
                await self._exchange(channel)
        finally:
            self.connected = False
            for dial in dials:
                dial.cancel()
            await asyncio.gather(*(channel.close() for channel in channels))

    def _first_dials(self) -> Iterator[tuple[int, float]]:
        """Yield each channel's port, and the seconds until it begins to dial."""
        (likeliest, *others), interval = self._ports, self._redial_ms / 1000
        for turn in range(self._channel_count):
            yield likeliest, interval * turn / self._channel_count
        for place, port in enumerate(others, 1):
            yield port, interval * place * _DIALS_BEFORE_THE_NEXT_PORT

    async def _dial(
        self, host: str, port: int, delay: float, channels: list[grpc.aio.Channel]
    ) -> tuple[int, grpc.aio.Channel]:
        await asyncio.sleep(delay)
        options = dict(CHANNEL_OPTIONS) | {
            "grpc.max_reconnect_backoff_ms": self._redial_ms,
            "grpc.ssl_target_name_override": credentials.SUBJECT,
            "grpc.max_receive_message_length": wire.MAX_ORDER_BYTES,
        }
        channel = grpc.aio.secure_channel(address(host, port), self._tls, [*options.items()])
        channels.append(channel)
        await channel.channel_ready()  # Only a server with this run's key passes the handshake.
        return port, channel

    async def _exchange(self, channel: grpc.aio.Channel) -> None:
        call: grpc.aio.StreamStreamCall[bytes, bytes]
        call = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")()
        writer = asyncio.create_task(self._write(call))
        try:
            while isinstance(frame := await call.read(), bytes):
                self.connected, self.last_heard = True, time.monotonic()
                if payload := self._mailbox.accept(frame):
                    self._on_order(codec.decode(payload, messages.Order))
        finally:
            writer.cancel()

    async def _write(self, call: "grpc.aio.StreamStreamCall[bytes, bytes]") -> None:
        with contextlib.suppress(grpc.aio.BaseError, grpc.RpcError, asyncio.InvalidStateError):
            await call.write(self._mailbox.frame(0, codec.encode(self._hello)))
            async for frame in self._mailbox.frames():
                await call.write(frame)
