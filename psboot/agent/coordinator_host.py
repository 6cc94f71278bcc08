"""Hosting the coordinator, which only the first node's agent does."""

import asyncio
import contextlib
import functools
import os
import time
from typing import TYPE_CHECKING

from psboot.agent.agent_config import AgentConfig
from psboot.backends.identity import LOOPBACK
from psboot.base import codec
from psboot.base.errors import SchedulerError
from psboot.base.threads import in_background, in_thread
from psboot.coordinator.recorder import Recorder
from psboot.coordinator.runtime import CoordinatorRuntime
from psboot.protocol import events, messages
from psboot.runs.event_log import EventLog
from psboot.runs.view import RunView
from psboot.spec.submission import Ownership, ownership

if TYPE_CHECKING:
    from psboot.agent.own_job import OwnJob

_FOLDER_CHECK_SECONDS = 2
_LAUNCHER_SECONDS = 3


class CoordinatorHost:
    """Runs the coordinator, reads instructions from stdin, and polls for a cancel."""

    def __init__(self, config: AgentConfig, live: int) -> None:
        identity = config.identity
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._log = EventLog(config.folder)
        self._past = RunView(self._log.read())
        write_live = functools.partial(os.write, live)
        self._recorder = Recorder(config.launch, EventLog(config.folder), write_live)
        process = events.Process.current()
        self._recorder.record(
            events.Launched(
                identity.names, identity.job_id, identity.step, identity.restarts, process
            )
        )
        self._runtime = CoordinatorRuntime(
            config.settings, identity.names, self._recorder, self._past, config.facts
        )
        self.serve_caller = self._runtime.serve_caller

    async def listen(self) -> int:
        """Start serving, and return the port."""
        identity = self._config.identity
        host = "[::]" if identity.job_id and len(identity.names) > 1 else LOOPBACK
        port = await self._runtime.server.listen(
            host, self._config.credentials, self._config.settings.control_ports
        )
        if self._past.cancel_requested or self._config.folder.is_replaced(self._config.launch):
            self._runtime.instruct(messages.Interrupt("cancel"))
        in_background(in_thread(self._follow_launcher))
        in_background(in_thread(self._watch_folder))
        if self._config.identity.job_id:
            in_background(self._use_the_sites_grace())
        return port

    def show(self, text: str) -> None:
        self._recorder.show(events.Output(text))

    async def finish(self, *, at_once: bool) -> None:
        if at_once:
            self._runtime.instruct(messages.Interrupt("kill"))
        await self._runtime.finished()

    async def release_nodes_if_unwatched(self) -> None:
        """End the job if the launcher is stopped: srun would wait for ever on a lost node."""
        identity, runtime = self._config.identity, self._runtime
        failure = runtime.outcome.failure if runtime.outcome else None
        if not (failure and failure.kind == "node" and identity.job_id):
            return
        # A launcher that runs answers the outcome with a credit.
        while 0 < self._recorder.credited_at < runtime.concluded_at:
            if time.monotonic() > runtime.concluded_at + _LAUNCHER_SECONDS:
                with contextlib.suppress(SchedulerError):
                    await in_thread(lambda: self._own_job().release())
                return
            await asyncio.sleep(0.01)

    async def _use_the_sites_grace(self) -> None:
        """Give the tasks all the time that Slurm allows, if its signal means a preemption."""
        await self._runtime.signalled.wait()
        with contextlib.suppress(SchedulerError):
            seconds = await in_thread(lambda: self._own_job().seconds_to_save())
            if seconds is not None:
                self._runtime.instruct(messages.Interrupt("signal", seconds))

    def _own_job(self) -> "OwnJob":
        from psboot.agent.own_job import OwnJob  # The backends would cost every run memory.

        return OwnJob(self._config)

    def _instruct(self, instruction: messages.Instruction) -> None:
        self._loop.call_soon_threadsafe(self._runtime.instruct, instruction)

    def _follow_launcher(self) -> None:
        """Read the launcher's instructions from stdin. When that closes, the launcher is gone."""
        with contextlib.suppress(OSError), open(0, "rb", closefd=False) as launcher:
            for line in launcher:
                with contextlib.suppress(ValueError):
                    instruction = codec.decode(line, messages.Instruction)
                    if isinstance(instruction, messages.Credit):
                        self._recorder.credit(instruction.limit)
                    else:
                        self._instruct(instruction)
        self._instruct(messages.Interrupt("cancel"))

    def _watch_folder(self) -> None:
        """Stop the run if its folder is removed or taken by another run, or it is told to there."""
        settings, before, has_warned = self._config.settings, Ownership.OURS, False
        at_start = self._past.interrupted
        while before is not Ownership.TAKEN:
            time.sleep(_FOLDER_CHECK_SECONDS)
            now = ownership(settings.run_dir, settings.submission)
            # The folder must be missing twice in a row, since an automounter can hide it briefly.
            if now is Ownership.TAKEN or now is before is Ownership.GONE:
                if not has_warned:
                    note = f"stopping: the run folder {settings.run_dir} was removed or moved"
                    self._loop.call_soon_threadsafe(self._recorder.record, events.Note(note))
                # Unless the folder was only moved, kill the tasks: a checkpoint would land in the
                # other run's folder, or recreate the removed one.
                was_moved = now is Ownership.GONE and self._config.folder.exists()
                self._instruct(messages.Interrupt("cancel" if was_moved else "kill"))
                has_warned = True
            with contextlib.suppress(OSError):
                self._past.update(self._log.read(containing=b'"Interrupted"'))
            # `psboot cancel` may not have reached Slurm, and Slurm may not reach this node.
            stop, config = self._past.interrupted, self._config
            if self._past.cancel_requested or (
                stop is not at_start and stop and stop.node == config.identity.name
            ):
                self._instruct(messages.Interrupt("cancel"))
            if config.folder.is_replaced(config.launch):
                self._instruct(messages.Interrupt("kill"))
            before = now
