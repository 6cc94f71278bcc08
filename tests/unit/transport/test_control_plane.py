"""The real server and link, over loopback: who gets in, and what survives a dropped line."""

import asyncio
import contextlib
import os

import grpc
import pytest

from psboot.base import codec
from psboot.protocol import messages
from psboot.protocol.events import Note, Progress
from psboot.transport import credentials, wire
from psboot.transport.client import CHANNEL_OPTIONS, Client
from psboot.transport.server import Server

KEY, OTHER_KEY = credentials.generate(), credentials.generate()
CANCEL = b"1 0 " + codec.encode(messages.Interrupt("cancel"))


class Rig:
    def __init__(self):
        self.launch = os.urandom(4).hex()
        self.heard, self.orders = asyncio.Queue(), asyncio.Queue()
        self.server = Server(self.launch, ["a", "b"], lambda *said: self.heard.put_nowait(said))
        self.link = Client(messages.Hello(self.launch, "a"), KEY, self.orders.put_nowait)

    @contextlib.asynccontextmanager
    async def running(self):
        self.port = await self.server.listen("127.0.0.1", KEY)
        linked = asyncio.create_task(self.link.run("127.0.0.1", wire.candidate_ports(self.launch)))
        await self.assert_undisturbed()
        yield self
        await self.assert_undisturbed()
        linked.cancel()
        await asyncio.wait([linked])
        await self.server.close()

    async def assert_undisturbed(self):
        self.link.send(Note("still here"))
        assert await self.heard.get() == ("a", Note("still here"))

    def hello(self, node="b", launch=None):
        return b"0 0 " + codec.encode(messages.Hello(launch or self.launch, node))

    async def refusal(self, pem, *frames):
        """Send frames as a client that trusts the server and shows `pem`."""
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
def play():
    # gRPC ties itself to the first event loop of a process.
    loop = asyncio.new_event_loop()

    async def within_a_rig(scene):
        async with Rig().running() as rig:
            return await scene(rig)

    yield lambda scene: loop.run_until_complete(asyncio.wait_for(within_a_rig(scene), 20))
    loop.close()


@pytest.mark.parametrize("pem", [None, OTHER_KEY], ids=["no key", "another run's key"])
def test_a_client_without_the_key(play, pem):
    assert play(lambda rig: rig.refusal(pem, rig.hello(), CANCEL)) == "UNAVAILABLE"


@pytest.mark.parametrize("who", [{"launch": "earlier"}, {"node": "stranger"}])
def test_an_agent_of_another_launch(play, who):
    assert play(lambda rig: rig.refusal(KEY, rig.hello(**who), CANCEL)) == "PERMISSION_DENIED"


@pytest.mark.parametrize(
    "frame",
    [b"\xff\x00", b"1 0 {", b'1 0 {"type":"Finish"}', b'1 0 {"type":"Note","text":1}', b"1 0 " + b"[" * 9999],
    ids=["bytes", "torn", "an order", "wrong type", "deep"],
)  # fmt: skip
def test_a_malformed_message(play, frame):
    assert play(lambda rig: rig.refusal(KEY, rig.hello(), frame, CANCEL)) == "INVALID_ARGUMENT"


def test_an_oversized_message(play):
    frame = b"1 0 " + codec.encode(Note("x" * wire.MAX_MESSAGE_BYTES))

    assert play(lambda rig: rig.refusal(KEY, rig.hello(), frame)) == "RESOURCE_EXHAUSTED"


def test_garbage_bytes(play):
    async def scene(rig):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
        writer.write(b"GET / HTTP/1.1\r\n\r\n" + bytes(range(256)))
        with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
            return await reader.read()
        return b""

    assert len(play(scene)) < 16  # At most a TLS alert, and then the server hangs up.


def test_an_agent_passes_over_another_run_on_its_first_port(play):
    async def scene(rig):
        heard = asyncio.Queue()
        server = Server(rig.launch, ["c"], lambda *said: heard.put_nowait(said))
        assert await server.listen("127.0.0.1", OTHER_KEY) != rig.port
        link = Client(messages.Hello(rig.launch, "c"), OTHER_KEY, print)
        link.send(Note("found you"))
        linked = asyncio.create_task(link.run("127.0.0.1", wire.candidate_ports(rig.launch)))
        said = await heard.get()
        linked.cancel()
        await asyncio.wait([linked, asyncio.create_task(server.close())])
        return said

    assert play(scene) == ("c", Note("found you"))


def test_dropped_connections_lose_and_repeat_nothing(play):
    async def scene(rig):
        arrived = []
        for number in range(60):
            rig.link.send(Note(str(number)))
            rig.server.send(["a"], messages.Clear(number))
            if number % 7 == 3:
                rig.link.redial()
            if number % 5 == 4:
                for _ in range(5):
                    said, order = await rig.heard.get(), await rig.orders.get()
                    arrived.append((int(said[1].text), order.attempt))
        return arrived

    assert play(scene) == [(number, number) for number in range(60)]


def test_a_flood_of_progress_is_thinned_and_holds_up_no_heartbeat(play):
    async def scene(rig):
        for step in range(1, 100_001):
            rig.link.send(Progress("worker-0", 0, step, 0))
        rig.link.beat(messages.Heartbeat(0))
        heard = []
        while not heard or getattr(heard[-1], "step", 0) < 100_000:
            heard.append((await rig.heard.get())[1])
        return heard

    heard = play(scene)
    assert heard[0] == messages.Heartbeat(0)
    assert len(heard) < 100
