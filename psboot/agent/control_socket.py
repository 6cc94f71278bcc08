"""The agent's Unix socket, through which the verbs control a running job."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable

from psboot.agent.processes.stacks import live_stacks
from psboot.agent.tasks.node_tasks import NodeTasks
from psboot.base import codec
from psboot.base.errors import Refused
from psboot.base.threads import in_thread
from psboot.protocol.calls import MAX_LINE_BYTES
from psboot.protocol.control_requests import ControlReply, ControlRequest
from psboot.protocol.socket_paths import CONTROL_SOCKET, short_path

_Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class ControlSocket:
    """Serves the verbs, and an Executor's caller and workers. Its 0700 folder is the access check."""

    def __init__(
        self,
        scratch: str,
        tasks: NodeTasks,
        restart: Callable[[], object],
        serve_caller: _Handler | None,
    ) -> None:
        self._scratch, self._tasks, self._restart = scratch, tasks, restart
        self._serve_caller = serve_caller

    async def open(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        # A temp folder that cannot hold a socket is no reason to fail a run.
        with contextlib.suppress(OSError), short_path(self._scratch, CONTROL_SOCKET) as path:
            listener.bind(path)
            self._server = await asyncio.start_server(
                self._serve, sock=listener, limit=MAX_LINE_BYTES
            )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            request: ControlRequest = codec.decode(await reader.readline(), ControlRequest)
            if request.purpose == "calls" and self._serve_caller:
                await self._serve_caller(reader, writer)
            elif request.purpose == "work":
                await self._tasks.serve_worker(request.task, reader, writer)
            else:
                try:
                    answer = await self._answer(request)
                except Refused as error:
                    answer = ControlReply(problem=str(error))
                writer.write(codec.encode(answer))
                await writer.drain()

    async def _answer(self, request: ControlRequest) -> ControlReply:
        runs = [
            run
            for run in self._tasks.runs
            if request.task in ("", run.task.name, run.task.name.partition(".")[0])
        ]
        if request.purpose == "restart":
            self._restart()
            return ControlReply()
        if request.purpose == "exec":
            argv, env = self._tasks.exec_command(request.task, request.command)
            return ControlReply(argv=argv, env=env, folder=os.getcwd())
        if request.purpose == "attach":
            if not (pids := [pid for run in runs for pid in run.paused]):
                raise Refused(f"{request.task} no longer waits in breakpoint().")
            return ControlReply(prompt=f"prompt-{min(pids)}")
        pending = {
            run.task.name: in_thread(live_stacks, run.processes, run.output, self._scratch)
            for run in runs
            if run.processes
        }
        return ControlReply(stacks={name: await stacks for name, stacks in pending.items()})
