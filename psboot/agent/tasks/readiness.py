"""Checking that a task's server is up. TensorFlow's is asked through grpcio alone."""

import asyncio
import contextlib
import re

import grpc

from psboot.plan.tasks import Task
from psboot.transport.client import CHANNEL_OPTIONS

_ANSWER_SECONDS = 30


async def server_answers(task: Task) -> None:
    """Return once the task's address answers as that task. Any gRPC server would connect."""
    name = re.compile(rb"/job:%b/replica:0/task:%d(?![0-9])" % (task.role.encode(), task.index))
    async with grpc.aio.insecure_channel(task.address, CHANNEL_OPTIONS) as channel:
        get_status: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        get_status = channel.unary_unary("/tensorflow.WorkerService/GetStatus")
        while True:
            with contextlib.suppress(grpc.RpcError):
                if name.search(await get_status(b"", wait_for_ready=True, timeout=10)):
                    return
            await asyncio.sleep(0.1)


async def port_accepts(task: Task, path: str = "") -> None:
    """Return once the task's address, as the other nodes know it, accepts a connection.

    Given a `path`, it must also answer a GET of that with 200.
    """
    host, _, port = task.address.rpartition(":")
    while True:
        with contextlib.suppress(OSError, ValueError, asyncio.TimeoutError):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with contextlib.closing(writer):
                if not path:
                    return
                writer.write(
                    f"GET {path} HTTP/1.1\r\nHost: {task.address}\r\nConnection: close\r\n\r\n".encode()
                )
                status = await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS)
                with contextlib.suppress(asyncio.TimeoutError):
                    # The server would log an error if we hung up in the middle of its answer.
                    await asyncio.wait_for(reader.read(), 1)
                if status.split()[1:2] == [b"200"]:
                    return
        await asyncio.sleep(0.5 if path else 0.1)
