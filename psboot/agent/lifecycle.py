"""Running an agent: its event loop, its parts, its clean-up, and the report of a crash."""

import asyncio
import contextlib
import os
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from psboot.agent.agent_config import AgentConfig
from psboot.agent.connection import Connection, forward_signals
from psboot.agent.processes.children import Children
from psboot.agent.processes.watchdog import Watchdog
from psboot.agent.workspace import Workspace
from psboot.base.errors import Refused
from psboot.base.threads import in_thread
from psboot.protocol.agent_lines import note_line


def run_and_exit(config: AgentConfig, live: int, errors: int) -> NoReturn:
    """Run the agent. `live` and `errors` lead to the launcher's ends of stdout and stderr."""

    def crash(error: BaseException) -> NoReturn:
        # The watchdog cleans up, and the launcher shows this text.
        summary = f"psboot: {config.identity.name}: {error}\n"
        lines = [summary] if isinstance(error, Refused) else traceback.format_exception(error)
        text = "".join(lines).encode(errors="replace")
        for descriptor in (errors, 2):
            with contextlib.suppress(OSError):
                os.write(descriptor, text)
        os._exit(1)

    def on_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "handle" in context and "exception" in context:
            crash(context["exception"])
        loop.default_exception_handler(context)

    threading.excepthook = lambda failed: crash(failed.exc_value or failed.exc_type())
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(on_loop_error)
    try:
        problem = loop.run_until_complete(_run_agent(config, live, errors))
    except Exception as error:  # noqa: BLE001
        crash(error)
    with contextlib.suppress(OSError):
        if problem:
            os.write(errors, f"psboot: {config.identity.name}: {problem}\n".encode())
        os.write(errors, config.identity.line("bye"))
    _log(problem or "done")
    os._exit(3 if problem else 0)  # Threads may be stuck on a disk, and gRPC is slow to leave.


async def _run_agent(config: AgentConfig, live: int, errors: int) -> str | None:
    identity, settings = config.identity, config.settings
    workspace = Workspace.choose(
        settings.run_dir, settings.submission, identity.name, settings.stage_dir
    )
    watchdog = Watchdog(workspace, errors)
    children = Children(watchdog)
    host, port = None, None
    if identity.rank == 0:
        from psboot.agent.coordinator_host import CoordinatorHost  # The others save this memory.

        host = CoordinatorHost(config, live)
        port = await host.listen()
    connection = Connection(config, workspace, children, host)
    forward_signals(connection, children)
    in_thread(_log, f"agent {identity.rank} of {len(identity.names)}, launch {config.launch}")

    problem = await connection.run(port)
    survivors = await children.kill_all(helpers_too=True)
    children.reap()
    if host:
        await host.finish(at_once=bool(problem))
    for note in await in_thread(workspace.remove):
        _log(note)
        with contextlib.suppress(OSError):
            os.write(errors, note_line(note))
    if not survivors:
        watchdog.dismiss()
    if host:
        await host.release_nodes_if_unwatched()
    elif (
        problem
        and settings.detach
        and settings.survives_node_loss
        and identity.rank < settings.worker_nodes
    ):
        from psboot.agent.first_node_watch import end_job_if_first_node_is_lost

        await end_job_if_first_node_is_lost(config, connection.signalled)
    return problem


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), f"{time.strftime('%F %T')} {text}\n".encode())
