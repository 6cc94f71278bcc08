"""Runs the agent, and on the first node the coordinator beside it."""

import asyncio
import contextlib
import os
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from psboot.control.agent_lines import agent_line
from psboot.control.messages import Interrupt
from psboot.node.agent import Agent, forward_signals
from psboot.node.children import Children
from psboot.node.setup import Workspace
from psboot.node.startup import STOP_SIGNALS, Startup
from psboot.node.threads import in_thread
from psboot.node.watchdog import Watchdog, remove_folders
from psboot.runs.events import Output


def serve(startup: Startup, live: int, errors: int) -> NoReturn:
    """`live` and `errors` lead to the launcher's ends of stdout and stderr."""

    def crash(error: BaseException) -> NoReturn:
        # The watchdog cleans up, and the launcher shows what we print here.
        text = "".join(traceback.format_exception(error)).encode(errors="replace")
        for descriptor in (errors, 2):
            with contextlib.suppress(OSError):
                os.write(descriptor, text)
        os._exit(1)

    def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            crash(context["exception"])
        loop.default_exception_handler(context)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(on_loop_error)
    try:
        problem = loop.run_until_complete(_serve(startup, live, errors))
    except Exception as error:  # noqa: BLE001
        crash(error)
    with contextlib.suppress(OSError):
        if problem:
            os.write(errors, f"psboot: {startup.identity.name}: {problem}\n".encode())
        os.write(errors, agent_line("bye", startup.identity))
    _log(problem or "done")
    os._exit(3 if problem else 0)  # Threads may be stuck on a disk, and gRPC is slow to leave.


async def _serve(startup: Startup, live: int, errors: int) -> str | None:
    identity = startup.identity
    workspace = Workspace.choose(startup.settings, identity.name)
    folders = (workspace.scratch, workspace.stage)
    watchdog = Watchdog(workspace.marker, folders, errors)
    children = Children(watchdog)
    service, port = None, None
    if identity.rank == 0:
        from psboot.node.first_node import start_coordinator  # The others save this memory.

        service, port = await start_coordinator(startup, live)
    agent = Agent(
        startup, workspace, children, lambda text: service and service.recorder.show(Output(text))
    )
    forward_signals(agent, children, {*STOP_SIGNALS, signal.SIGCHLD})
    in_thread(_log, f"agent {identity.rank} of {len(identity.names)}, launch {startup.launch}")

    problem = await agent.run(port)
    survivors = await children.kill_all()
    children.reap()
    if service:
        if problem:
            service.instruct(Interrupt("kill"))
        await service.finished()
    await in_thread(remove_folders, folders)
    if not survivors and not any(map(os.path.exists, folders)):
        watchdog.dismiss()
    return problem


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{time.strftime('%F %T')} {text}\n".encode())
