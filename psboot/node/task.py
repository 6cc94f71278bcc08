"""One task on its node, from start to exit."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from psboot import procfs
from psboot.control import messages
from psboot.errors import UsageError
from psboot.node import stacks
from psboot.node.output import Output, echo, match_once
from psboot.node.readiness import server_answers
from psboot.node.starter import Starter
from psboot.node.threads import in_thread
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import Context
from psboot.runs import events
from psboot.runs.folder import RunFolder


@dataclass(frozen=True)
class Outlets:
    """Where a task's news go. All may be called from any thread."""

    send: Callable[[messages.Message], object]
    show: Callable[[str], object]

    def note(self, text: str) -> None:
        self.send(events.Note(text))


class TaskRun:
    """Starts at once; `done` completes when nothing of the task is left."""

    def __init__(self, starter: Starter, context: Context, outlets: Outlets) -> None:
        self.task, self.attempt = context.task, context.attempt
        # Set as soon as the task has reason to exit, so that its exit is not held against it.
        self.asked = False
        self._starter = starter
        self._settings = starter.settings
        self._context = context
        self._outlets = outlets
        self._loop = asyncio.get_running_loop()
        self._group: int | None = None
        self._signal: asyncio.Future[int] = self._loop.create_future()
        self._killed = False
        self._was_frozen: bool | None = None
        self._dump: asyncio.Future[None] | None = None
        self._dumped: list[bytes] = []
        self._kill_timer: asyncio.TimerHandle | None = None
        self._folder = RunFolder(self._settings.run_dir)
        header = f"\n--- psboot: attempt {self.attempt} on {self.task.node} ---\n"
        self.output = Output(self._folder.task_log(self.task.name), header, outlets.note)
        self.done = asyncio.create_task(self._run())

    @property
    def is_server(self) -> bool:
        return self.task.role != framework_of(self._settings).driver

    def stop(self) -> None:
        if not self._signal.done():
            self._send_signal(signal.Signals[self._settings.stop_signal])
            self._kill_timer = self._loop.call_later(self._settings.grace, self.kill)

    def kill(self) -> None:
        self._killed = True
        self._send_signal(signal.SIGKILL)

    async def freeze(self) -> None:
        if self._group and self._was_frozen is None:
            self.asked, self._was_frozen = True, False
            members = await in_thread(stacks.freeze, self._group)
            self._was_frozen = any(member.state == "T" for member in members)

    def dump(self) -> None:
        if self._group is None:
            self.kill()
        elif not self._dump:
            self.asked = True
            self.output.listeners.append(self._dumped.append)
            self._dump = asyncio.create_task(self._abort(self._group))

    async def _abort(self, group: int) -> None:
        await self.freeze()
        await in_thread(stacks.abort_pythons, group)

    def _send_signal(self, number: int) -> None:
        self.asked = True
        if not self._signal.done():
            self._signal.set_result(number)
        if self._group:
            procfs.send(-self._group, number)
            procfs.send(-self._group, signal.SIGCONT)

    async def _run(self) -> None:
        self._listen()
        name, pid = self.task.name, None
        exited = messages.TaskExited(name, self.attempt, None, 0)
        try:
            either: list[asyncio.Future[Any]] = [self._starter.warm, self._signal]
            await asyncio.wait(either, return_when="FIRST_COMPLETED")
            if not self._signal.done():
                pid, exit_code = await self._starter.start(
                    self._context, self.output.writer, shielded=self.is_server
                )
                exited.exit_code = await self._watch(pid, exit_code)
        except (OSError, UsageError) as error:
            os.write(
                self.output.writer,
                f"psboot: cannot start {name}: {error}\n".encode(errors="replace"),
            )
            exited.exit_code = 127 if isinstance(error, FileNotFoundError) else 126
        exited.time, exited.asked = time.time(), self.asked
        if pid:
            await self._end_group(pid)
        await self._report(exited)
        if pid:
            await self._starter.children.kill_remains(pid, self._starter.marker(self._context))

    def _listen(self) -> None:
        settings = self._settings
        if self.task.name == framework_of(settings).chief and not settings.sweep:
            self.output.listeners.append(echo(self._outlets.show))
        if settings.ready.startswith("log:") and self.task.role != "ps":
            self.output.listeners.append(match_once(settings.ready[4:], self._ready))

    def _ready(self) -> None:
        self._outlets.send(events.TaskReady(self.task.name, self.attempt))

    async def _watch(self, pid: int, exit_code: "asyncio.Future[int]") -> int:
        self._group = pid
        self._outlets.send(events.TaskStarted(self.task.name, self.attempt, pid))
        if self._signal.done():
            self._send_signal(signal.SIGKILL if self._killed else self._signal.result())
        probe = asyncio.create_task(self._probe())
        try:
            return await exit_code
        finally:
            probe.cancel()

    async def _probe(self) -> None:
        settings = self._settings
        if settings.ready != "server":
            if self.task.role == "ps":
                self._ready()
        elif settings.synchronous and self.task.name != framework_of(settings).chief:
            await server_answers(self.task)
            self._ready()

    async def _end_group(self, group: int) -> None:
        if self._dump:
            await self._dump
        elif self.asked:
            # A shell dies on the stop signal at once, while the trainer under it still saves.
            with contextlib.suppress(asyncio.TimeoutError):
                ended = self._starter.children.group_ended(group)
                await asyncio.wait_for(ended, self._settings.grace)
        self._group = None
        procfs.send(-group, signal.SIGKILL)
        if self._kill_timer:
            self._kill_timer.cancel()

    async def _report(self, exited: messages.TaskExited) -> None:
        await self.output.close()
        self._starter.notices.drain()
        if self._dump:
            text = b"".join(self._dumped).decode(errors="replace")
            exited.stood_at = stacks.main_thread_frames(text)
            exited.was_frozen = bool(self._was_frozen)
            await in_thread(stacks.save, self._folder.stacks(self.task.name, self.attempt), text)
        if self._dump or (exited.exit_code and not exited.asked):
            exited.last_lines = self.output.last_lines()
        self._outlets.send(exited)
