"""What only the first node does: host the coordinator, and listen to the launcher."""

import asyncio
import contextlib
import json
import os

from psboot import codec
from psboot.control import messages
from psboot.control.recorder import Recorder
from psboot.control.service import Service
from psboot.node.identity import LOOPBACK
from psboot.node.startup import Startup
from psboot.node.threads import in_thread
from psboot.runs import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView


async def start_coordinator(startup: Startup, live: int) -> tuple[Service, int]:
    """Return the running coordinator and its port."""
    settings, identity = startup.settings, startup.identity
    log = EventLog(RunFolder(settings.run_dir))
    past = RunView(log.read())

    def write_live(lines: bytes) -> None:
        while lines:
            lines = lines[os.write(live, lines) :]

    recorder = Recorder(startup.launch, log.append, write_live)
    recorder.record(
        events.Launched(
            identity.names,
            identity.job_id,
            identity.step,
            identity.restarts,
            events.Process.current(),
        )
    )
    service = Service(settings, startup.launch, identity.names, recorder, past)
    port = await service.server.listen("[::]" if identity.job_id else LOOPBACK, startup.credentials)
    if past.cancel_requested:
        service.instruct(messages.Interrupt("cancel"))
    in_thread(_follow_launcher, service, asyncio.get_running_loop())
    return service, port


def _follow_launcher(service: Service, loop: asyncio.AbstractEventLoop) -> None:
    """Read the launcher's instructions from stdin. When that closes, the launcher is gone."""
    with contextlib.suppress(OSError), open(0, "rb", closefd=False) as launcher:
        for line in launcher:
            with contextlib.suppress(ValueError):
                instruction = codec.decode(json.loads(line), messages.INSTRUCTIONS)
                loop.call_soon_threadsafe(service.instruct, instruction)
    loop.call_soon_threadsafe(service.instruct, messages.Interrupt("cancel"))
