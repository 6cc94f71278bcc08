"""The real gRPC server and client over loopback: authentication, bad input and reconnects."""

import asyncio
import contextlib
import os

import grpc
import pytest

from psboot.base import codec
from psboot.protocol import messages
from psboot.protocol.events import Note
from psboot.protocol.messages import Sample
from psboot.transport import credentials, wire
from psboot.transport.client import CHANNEL_OPTIONS, Client
from psboot.transport.server import Server

KEY, OTHER_KEY = credentials.generate(), credentials.generate()
CANCEL = b"1 0 " + codec.encode(messages.Interrupt("cancel"))


class Connection:
    """A server with one connected client."""

    def __init__(self):
        self.launch = os.urandom(4).hex()
        self.received, self.orders = asyncio.Queue(), asyncio.Queue()
        self.server = Server(
            self.launch, ["a", "b"], lambda *message: self.received.put_nowait(message)
        )
        self.client = Client(messages.Hello(self.launch, "a"), KEY, self.orders.put_nowait)

    @contextlib.asynccontextmanager
    async def running(self):
        self.port = await self.server.listen("127.0.0.1", KEY)
        client_task = asyncio.create_task(
            self.client.run("127.0.0.1", wire.candidate_ports(self.launch))
        )
        await self.assert_still_connected()
        yield self
        await self.assert_still_connected()
        client_task.cancel()
        await asyncio.wait([client_task])
        await self.server.close()

    async def assert_still_connected(self):
        self.client.send(Note("still here"))
        assert await self.received.get() == ("a", Note("still here"))

    def hello(self, node="b", launch=None):
        return b"0 0 " + codec.encode(messages.Hello(launch or self.launch, node))

    async def refusal(self, pem, *frames):
        """Send frames as a client that trusts the server and presents `pem`. Return the status."""
        # grpc.aio would replace the server's status with INTERNAL if a write came after it.
        return await asyncio.to_thread(self._blocking_refusal, pem, frames)

    def _blocking_refusal(self, pem, frames):
        key, certificate = credentials.split(pem) if pem else (None, None)
        tls = grpc.ssl_channel_credentials(credentials.split(KEY)[1], key, certificate)
        options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", credentials.SUBJECT)]
        with grpc.secure_channel(f"127.0.0.1:{self.port}", tls, options) as channel:
            call = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(iter(frames))
            with contextlib.suppress(grpc.RpcError):
                list(call)
            return call.code().name


@pytest.fixture(scope="module")
def run_scenario():
    # gRPC ties itself to the first event loop of a process.
    loop = asyncio.new_event_loop()

    async def with_connection(scenario):
        async with Connection().running() as connection:
            return await scenario(connection)

    yield lambda scenario: loop.run_until_complete(asyncio.wait_for(with_connection(scenario), 20))
    loop.close()


@pytest.mark.parametrize("pem", [None, OTHER_KEY], ids=["no key", "another run's key"])
def test_a_client_without_the_key(run_scenario, pem):
    assert (
        run_scenario(lambda connection: connection.refusal(pem, connection.hello(), CANCEL))
        == "UNAVAILABLE"
    )


@pytest.mark.parametrize("who", [{"launch": "earlier"}, {"node": "unknown"}])
def test_an_agent_of_another_launch(run_scenario, who):
    assert (
        run_scenario(lambda connection: connection.refusal(KEY, connection.hello(**who), CANCEL))
        == "PERMISSION_DENIED"
    )


@pytest.mark.parametrize(
    "frame",
    [b"\xff\x00", b"1 0 {", b'1 0 {"type":"Finish"}', b'1 0 {"type":"Note","text":1}', b"1 0 " + b"[" * 9999],
    ids=["bytes", "torn", "an order", "wrong type", "deep"],
)  # fmt: skip
def test_a_malformed_message(run_scenario, frame):
    assert (
        run_scenario(lambda connection: connection.refusal(KEY, connection.hello(), frame, CANCEL))
        == "INVALID_ARGUMENT"
    )


def test_an_oversized_message(run_scenario):
    frame = b"1 0 " + codec.encode(Note("x" * wire.MAX_MESSAGE_BYTES))

    assert (
        run_scenario(lambda connection: connection.refusal(KEY, connection.hello(), frame))
        == "RESOURCE_EXHAUSTED"
    )


def test_garbage_bytes(run_scenario):
    async def scenario(connection):
        reader, writer = await asyncio.open_connection("127.0.0.1", connection.port)
        writer.write(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            return await reader.read()
        return b""

    assert len(run_scenario(scenario)) < 16  # At most a TLS alert, and then the server hangs up.


def test_an_agent_passes_over_another_run_on_its_first_port(run_scenario):
    async def scenario(connection):
        received = asyncio.Queue()
        server = Server(connection.launch, ["c"], lambda *message: received.put_nowait(message))
        assert await server.listen("127.0.0.1", OTHER_KEY) != connection.port
        client = Client(messages.Hello(connection.launch, "c"), OTHER_KEY, print)
        client.send(Note("found you"))
        client_task = asyncio.create_task(
            client.run("127.0.0.1", wire.candidate_ports(connection.launch))
        )
        message = await received.get()
        client_task.cancel()
        await asyncio.wait([client_task, asyncio.create_task(server.close())])
        return message

    assert run_scenario(scenario) == ("c", Note("found you"))


def test_dropped_connections_lose_and_repeat_nothing(run_scenario):
    async def scenario(connection):
        arrived = []
        for number in range(60):
            connection.client.send(Note(str(number)))
            connection.server.send(["a"], messages.Clear(number))
            if number % 7 == 3:
                connection.client.redial()
            if number % 5 == 4:
                for _ in range(5):
                    message, order = await connection.received.get(), await connection.orders.get()
                    arrived.append((int(message[1].text), order.attempt))
        return arrived

    assert run_scenario(scenario) == [(number, number) for number in range(60)]


def test_a_flood_of_progress_is_thinned_and_holds_up_no_heartbeat(run_scenario):
    async def scenario(connection):
        for step in range(1, 100_001):
            connection.client.send(Sample("worker-0", 0, step))
        connection.client.beat(messages.Heartbeat(0))
        received = []
        while not received or getattr(received[-1], "step", 0) < 100_000:
            received.append((await connection.received.get())[1])
        return received

    received = run_scenario(scenario)
    assert received[0] == messages.Heartbeat(0)
    assert len(received) < 100
