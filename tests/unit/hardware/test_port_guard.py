"""The guard of a port sorts connections by their source, in the real kernel, over loopback."""

import asyncio
import contextlib
import ipaddress
import random
import select
import socket

from psboot.base.ports import count_listeners, hold
from psboot.hardware.port_guard import PortGuard
from psboot.hardware.source_filter import admit_only


def test_exactly_the_admitted_addresses_reach_the_server():
    chance = random.Random(1)
    sources = [ipaddress.ip_address("127.9.0.0") + offset for offset in range(1, 400)]
    admitted = [source for source in sources if chance.random() < 0.6]
    with contextlib.ExitStack() as stack:
        guard = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
        admit_only(guard, list(ipaddress.collapse_addresses(admitted)))
        server = stack.enter_context(socket.create_server(guard.getsockname(), reuse_port=True))
        served = []
        for source in sources:
            with socket.create_connection(guard.getsockname(), source_address=(str(source), 0)):
                (taker,) = select.select([guard, server], [], [])[0]
                taker.accept()[0].close()
                served += [source] if taker is server else []
    assert served == admitted


def test_a_port_that_cannot_be_closed_stays_usable_and_the_run_is_warned():
    async def close(holder):
        guard = PortGuard(notes.append)
        guard.admit(str(ipaddress.ip_address("10.0.0.0") + 2 * n) for n in range(5000))
        guard.close_port(holder)

    notes = []
    with hold(0) as holder:
        asyncio.run(close(holder))
        assert count_listeners(holder.getsockname()[1]) == 0
    assert [(note.is_warning, "open to every host" in note.text) for note in notes] == [
        (True, True)
    ]
