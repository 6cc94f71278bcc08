"""Checking that a task's server is up. TensorFlow's is asked through grpcio alone."""

import asyncio
import contextlib
import re

import grpc

from psboot.plan.tasks import Task
from psboot.transport.client import CHANNEL_OPTIONS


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


async def port_accepts(task: Task) -> None:
    """Return once the task's address, as the other nodes know it, accepts a connection."""
    host, _, port = task.address.rpartition(":")
    while True:
        with contextlib.suppress(OSError):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            writer.close()
            return
        await asyncio.sleep(0.1)
