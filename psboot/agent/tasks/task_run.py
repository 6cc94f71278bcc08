"""Running one task on its node: starting it, stopping it, and reporting its exit."""

import asyncio
import os
import re
import signal
import time
from collections.abc import Awaitable, Callable

from msgspec import Struct

from psboot.agent.processes import signalling, stacks
from psboot.agent.processes.children import Child
from psboot.agent.processes.output import Output, echo, match_once
from psboot.agent.processes.task_processes import TaskProcesses
from psboot.agent.tasks.disk_space import full_disk, watch_saves
from psboot.agent.tasks.meter import Meter, StepRate
from psboot.agent.tasks.process_factory import ProcessFactory
from psboot.agent.tasks.readiness import port_accepts, server_answers
from psboot.agent.tasks.task_progress import TaskProgress
from psboot.base.errors import Refused
from psboot.base.signals import USER_SIGNALS
from psboot.base.threads import first_of, in_background, in_thread
from psboot.plan.frameworks import framework_of, is_asynchronous, is_tf_ps_by_default
from psboot.plan.roles import TRIAL
from psboot.plan.tasks import Context
from psboot.protocol import events, messages

# How long a slow disk may delay the news of a failure.
_DISK_SECONDS = 2
# How long a process may take to exit, once its main thread has died of an error.
_EXIT_SECONDS = 60
# TensorFlow prints this every 10 s for each server that a new session cannot reach.
_STILL_WAITING = rb"still waiting for response from worker: /job:(\w+)/replica:0/task:(\d+)"


class TaskReporter(Struct, frozen=True):
    """A task's link to the rest of the agent. `send` and `show` work from any thread."""

    send: Callable[[messages.Message], object]
    show: Callable[[str], object]
    # Tells whether Slurm is signalling the whole step to stop.
    is_step_stopping: Callable[[], Awaitable[bool]]

    def note(self, text: str) -> None:
        self.send(events.Note(text))


class TaskRun:
    """One start of one task. It waits for `ready`, and `done` completes when no process is left."""

    def __init__(
        self,
        factory: ProcessFactory,
        context: Context,
        reporter: TaskReporter,
        ready: "asyncio.Future[None] | None" = None,
    ) -> None:
        self.task, self.attempt = context.task, context.attempt
        # Set as soon as the task is expected to exit, so that its exit is not a failure.
        self.asked = False
        self.role = framework_of(factory.settings).role_of(context.task)
        self.ready_mode = self.role.ready_mode(factory.settings)
        self.processes: TaskProcesses | None = None
        shares_steps = framework_of(factory.settings).has_ps and is_asynchronous(factory.settings)
        self.meter = Meter(self.task.name, self.attempt, StepRate(may_share_steps=shares_steps))
        self.progress = TaskProgress(factory.settings, context, self.meter, reporter.send)
        # Its processes that wait in `breakpoint()`, and whether somebody is attached to each.
        self.paused: dict[int, bool] = {}
        self.unattended_seconds = 0.0
        self._memory_kills = factory.memory.kills()
        self._ready_to_start = ready
        self._factory = factory
        self._settings = factory.settings
        self._context = context
        self._reporter = reporter
        self._stop: asyncio.Future[None] = asyncio.Future()
        self._grace = 0.0
        self._is_deadline = False
        self._kill: asyncio.Future[None] = asyncio.Future()
        self._exited = messages.TaskExited(self.task.name, self.attempt, None, 0)
        self._was_frozen: bool | None = None
        # After a hang, the stacks of each of its Python processes.
        self._dump: asyncio.Future[list[str]] | None = None
        header = f"\n--- psboot: attempt {self.attempt} on {self.task.node} at {time.strftime('%F %T')} ---\n"
        self.output = Output(factory.folder.task_log(self.task.name), header, reporter.note)
        self.done = in_background(self._run())

    def expect_exit(self) -> None:
        """Note that the task is expected to exit, and whether it had raised an error before."""
        if not self.asked and not self._exited.time:
            self.asked, self._exited.raised_at = True, self.output.raised_at
            self._exited.last_lines = self.output.last_lines() if self.output.raised_at else ()

    def stop(self, grace: float | None = None, *, is_deadline: bool = False) -> None:
        self.expect_exit()
        self._grace = max(self._grace, self._settings.grace if grace is None else grace)
        if not self._stop.done():
            self._is_deadline = is_deadline
            self._stop.set_result(None)

    def kill(self) -> None:
        if self._exited.has_served is False:  # Its server may have started since the last look.
            self._exited.has_served = self._factory.ports.has_server(self.task.slot)
        self.stop()
        if not self._kill.done():
            self._kill.set_result(None)

    async def await_exit_after_error(self, pid: int) -> None:
        """Fail the task if its main thread has died, and a thread or a child keeps it alive."""
        step = self.meter.step_rate.step
        if await first_of(self.done, self._stop, timeout=_EXIT_SECONDS):
            return
        processes = self.processes
        # If the steps go on, what has died was only a helper that a script had started.
        if (
            processes
            and step == self.meter.step_rate.step
            and await in_thread(processes.is_main_python, pid)
        ):
            self._exited.has_lingered = True
            await in_thread(processes.kill)

    def pass_on(self, number: int) -> bool:
        """Give a signal to the processes that handle it, and tell if there were any. Blocks."""
        processes = self.processes
        return processes is not None and signalling.pass_on(processes, number)

    async def freeze(self) -> None:
        if self.processes and self._was_frozen is None:
            self.expect_exit()
            self._was_frozen = False
            members = await in_thread(stacks.freeze, self.processes)
            self._was_frozen = any(member.state == "T" for member in members)

    def dump(self) -> None:
        if self.processes is None:
            self.kill()
        elif not self._dump:
            self.expect_exit()
            self._dump = in_background(self._abort(self.processes))

    async def _abort(self, processes: TaskProcesses) -> list[str]:
        await self.freeze()
        return await in_thread(stacks.last_stacks, processes, self.output)

    async def _run(self) -> None:
        self._listen()
        is_trainer = not self.role.command
        for condition in filter(
            None, (self._ready_to_start, self._factory.warm if is_trainer else None)
        ):
            await first_of(condition, self._stop)
        self.meter.started_at = time.monotonic()
        child = None if self._stop.done() else await self._start()
        if child is None:
            self._exited.time, self._exited.asked = time.time(), self.asked
            await self._report()
            return
        marker = self._factory.marker(self._context)
        self.processes = processes = TaskProcesses(child.id, marker, self.output.inode)
        self._reporter.send(events.TaskStarted(self.task.name, self.attempt, child.id.pid))
        await self._watch(child, processes)
        self.processes = None
        killing = in_thread(processes.kill)
        # Its slot is given away as soon as we report.
        if self.role.is_queued or self.task.trial is not None:
            self._exited.left_processes = bool(await killing)
        await self._report()
        await killing
        self._factory.children.forget(child.id)

    async def _start(self) -> Child | None:
        try:
            return await self._factory.start(self._context, self.output.writer)
        except (OSError, Refused) as error:
            message = f"psboot: cannot start {self.task.name}: {error}\n"
            os.write(self.output.writer, message.encode(errors="replace"))
            self._exited.exit_code = 127 if isinstance(error, FileNotFoundError) else 126
            return None

    async def _watch(self, child: Child, processes: TaskProcesses) -> None:
        """Return when the first process has exited, and the others have had their grace."""
        stopping = in_background(self._obey_stop(child, processes))
        watchers = [
            in_background(watch()) for watch in (self._probe, self._watch_port, self._watch_saves)
        ]
        exited = self._exited
        code = await child.exit_code
        exited.exit_code = code = 1 if exited.has_lingered else code
        exited.time, exited.asked = time.time(), self.asked
        for watcher in watchers:
            watcher.cancel()
        self.meter.close(child.usage[0])
        may_be_from_term = not self.asked and (code >= 0 or code == -signal.SIGTERM)
        if may_be_from_term and await self._reporter.is_step_stopping():
            exited.asked = self.asked = True
        if self._dump:
            await self._dump
        elif self._stop.done():
            await stopping
        elif self.asked or -code in USER_SIGNALS:
            # Slurm's signal to every process ends a shell at once, while its trainer still saves.
            self.stop()
            await stopping
        stopping.cancel()

    async def _obey_stop(self, child: Child, processes: TaskProcesses) -> None:
        await asyncio.shield(self._stop)
        if not self._kill.done():
            number = signal.Signals[self._settings.stop_signal if self.role.drives else "SIGTERM"]
            if self._is_deadline and self._settings.deadline_signal:
                expected = signal.Signals[self._settings.deadline_signal]
                number = (
                    expected
                    if await in_thread(signalling.is_handled, processes, expected)
                    else number
                )
            asking = in_background(
                signalling.ask_to_stop(processes, number, self._grace, child.exit_code)
            )
            given = 0.0
            while (more := self._grace - given) > 0:
                given = self._grace
                await first_of(asking, self._kill, timeout=more)
            if not asking.cancel() and child.exit_code.done():
                return
        await in_thread(processes.kill)

    def _listen(self) -> None:
        settings = self._settings
        self.output.listeners.append(self.meter.showed_life)
        if self.progress.trains:
            self.output.listeners.append(self.progress.log_reader.listen)
        framework = framework_of(settings)
        if self.task.name == framework.chief and not framework.driver.is_queued:
            self.output.listeners.append(echo(self._reporter.show))
        if self.progress.trains and framework.has_ps:
            self.output.listeners.append(self._notice_waiting)
        if self.ready_mode.startswith("log:"):
            self.output.listeners.append(match_once(self.ready_mode[4:], self._ready))

    def _notice_waiting(self, chunk: bytes) -> None:
        for role, index in set(re.findall(_STILL_WAITING, chunk)):
            awaited = f"{role.decode()}-{index.decode()}"
            self._reporter.send(messages.StillWaiting(self.task.name, self.attempt, awaited))

    def _ready(self) -> None:
        self._reporter.send(events.TaskReady(self.task.name, self.attempt))

    @property
    def _is_chief(self) -> bool:
        chiefs = framework_of(self._settings).chief, TRIAL.task_name(self.task.trial_number or 0)
        return self.task.name in chiefs

    async def _watch_saves(self) -> None:
        if self._is_chief and self.progress.trains:
            send, is_saving = self._reporter.send, self.progress.saw_saving
            await watch_saves(self._settings, self._context, send, is_saving)

    async def _probe(self) -> None:
        """Report the task as ready, under those --ready modes that the agent checks itself."""
        settings, task, (mode, _, path) = self._settings, self.task, self.ready_mode.partition(":")
        if mode in ("port", "http"):
            await port_accepts(task, path)
        elif (
            mode == "server"
            and settings.synchronous
            and not (self._is_chief or self.role.is_observer)
        ):
            await server_answers(task)
        elif mode != "started" or self.role.is_observer:
            return
        self._ready()

    async def _watch_port(self) -> None:
        """Find out whether the task serves its port, where that shows a forgotten --framework."""
        is_member = self.role.is_in_framework and not self.role.is_observer
        if is_member and is_tf_ps_by_default(self._settings):
            self._exited.has_served, pause = False, 0.02
            while not self._factory.ports.has_server(self.task.slot):
                pause = min(1.1 * pause, 2)
                await asyncio.sleep(pause)
            self._exited.has_served = True

    async def _report(self) -> None:
        exited = self._exited
        await self.output.close()
        self._factory.client_pipe.drain()
        self.progress.close()
        if self._dump:
            dumped = await self._dump
            exited.main_frames = stacks.main_thread_frames(dumped)
            exited.was_frozen = bool(self._was_frozen)
            path = self._factory.folder.stacks(self.task.name, self.attempt)
            await in_thread(stacks.save, path, dumped)
        if self._dump or (exited.exit_code and not exited.last_lines):
            exited.last_lines = self.output.last_lines()
        if exited.exit_code and not exited.asked:
            exited.raised_at = self.output.raised_at
            exited.memory_limit = self._factory.memory_limit
            exited.memory_kills = self._factory.memory.kills() - self._memory_kills
            exited.gpu_faults = await self._factory.health.faults_of(self.task.gpus)
            if exited.exit_code != -signal.SIGKILL:
                looking = in_thread(full_disk, self._settings, self.task)
                if await first_of(looking, timeout=_DISK_SECONDS):
                    exited.full_disk = looking.result()
        exited.vitals = self.meter.vitals(is_over=True)
        self._reporter.send(exited)
