"""The coordinator's gRPC server, which holds one stream to each agent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence

import grpc

from psboot.base import codec
from psboot.base.errors import Refused
from psboot.base.ports import is_free
from psboot.protocol import messages
from psboot.transport import credentials, wire


class Server:
    """Accepts this launch's agents, and nobody else."""

    def __init__(
        self, launch: str, names: Sequence[str], deliver: Callable[[str, messages.Message], None]
    ) -> None:
        self._launch = launch
        self._deliver = deliver
        self._mailboxes = {name: wire.Mailbox() for name in names}
        self._streams: dict[str, object] = {}
        self._stream_closed = asyncio.Event()
        attach = grpc.stream_stream_rpc_method_handler(self._attach)  # type: ignore[var-annotated]
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: attach})],
            options=[
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
                ("grpc.server_handshake_timeout_ms", 30_000),
                # All agents of a large job arrive at once; gRPC would turn away those past 1,000.
                ("grpc.server.max_pending_requests", 1000 + 2 * len(names)),
                ("grpc.server.max_pending_requests_hard_limit", 3000 + 2 * len(names)),
                *wire.QUIET_OPTIONS,
            ],
        )

    async def listen(self, host: str, pem: bytes, allowed: tuple[int, int] | None = None) -> int:
        key, certificate = credentials.split(pem)
        tls = grpc.ssl_server_credentials([(key, certificate)], certificate, True)  # noqa: FBT003
        ports = wire.candidate_ports(self._launch, allowed)
        for port in filter(is_free, ports):
            with contextlib.suppress(RuntimeError):
                self._server.add_secure_port(f"{host}:{port}", tls)
                await self._server.start()
                return port
        raise Refused(
            f"the coordinator's ports {ports} are all taken. Submit the run again, or widen --control_ports."
        )

    def send(self, nodes: Sequence[str], order: messages.Order) -> None:
        payload = codec.encode(order)
        for node in nodes:
            self._mailboxes[node].post(payload)

    def is_connected(self, node: str) -> bool:
        return node in self._streams

    async def hung_up(self, nodes: Sequence[str]) -> None:
        """Wait until these nodes have closed their streams."""
        for node in nodes:
            while node in self._streams:
                self._stream_closed.clear()
                await self._stream_closed.wait()

    async def close(self) -> None:
        await self._server.stop(None)

    async def _attach(
        self, frames: AsyncIterator[bytes], context: "grpc.aio.ServicerContext[bytes, bytes]"
    ) -> None:
        node = self._identify(await anext(aiter(frames), b""))
        if node is None:
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "not an agent of this launch")
        mailbox = self._mailboxes[node]
        mailbox.beat()
        writing = asyncio.Lock()
        self._streams[node] = writer = asyncio.create_task(_write(mailbox, context, writing))
        try:
            async for frame in frames:
                try:
                    payload = mailbox.accept(frame)
                    message = codec.decode(payload, messages.Message) if payload else None
                except ValueError:
                    async with writing:  # gRPC cannot abort a call in the middle of a write.
                        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "malformed message")
                if isinstance(message, messages.Heartbeat):
                    mailbox.beat()
                if message:
                    # Deliver through the event loop, which reports errors that gRPC would swallow.
                    asyncio.get_running_loop().call_soon(self._deliver, node, message)
        finally:
            writer.cancel()
            if self._streams.get(node) is writer:
                del self._streams[node]
                self._stream_closed.set()

    def _identify(self, frame: bytes) -> str | None:
        with contextlib.suppress(ValueError):
            match codec.decode(wire.split_frame(frame)[2], messages.Message):
                case messages.Hello(self._launch, node) if node in self._mailboxes:
                    return node
        return None


async def _write(
    mailbox: wire.Mailbox, context: "grpc.aio.ServicerContext[bytes, bytes]", writing: asyncio.Lock
) -> None:
    with contextlib.suppress(grpc.aio.BaseError, grpc.aio.InternalError):
        async for frame in mailbox.frames():
            async with writing:
                await context.write(frame)
