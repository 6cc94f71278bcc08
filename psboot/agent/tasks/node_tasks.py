"""Carries out the coordinator's orders on one node."""

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from psboot.agent.agent_config import AgentConfig
from psboot.agent.checkpoint_search import find_checkpoints
from psboot.agent.inventory import Inventory
from psboot.agent.processes.children import Children
from psboot.agent.staging import Stager
from psboot.agent.tasks.client_pipe import ClientPipe, Report
from psboot.agent.tasks.process_factory import ProcessFactory
from psboot.agent.tasks.task_run import TaskReporter, TaskRun
from psboot.agent.tasks.task_sampler import TaskSampler
from psboot.agent.tasks.workload import report_busy
from psboot.agent.workspace import Workspace
from psboot.base import procfs
from psboot.base.errors import Refused
from psboot.base.text import signal_name
from psboot.base.threads import in_background, in_thread
from psboot.hardware.gpu_sampler import GpuSampler
from psboot.hardware.port_guard import PortGuard
from psboot.plan.frameworks import closes_ports, framework_of
from psboot.plan.tasks import Checkpoints, Cluster, Context
from psboot.protocol import calls, events, messages
from psboot.protocol.packed_cluster import PackedCluster

if TYPE_CHECKING:
    from psboot.agent.tasks.call_feeder import CallFeeder

# How long a sidecar gets to flush. It is short, because the job's GPUs are idle meanwhile.
_SIDECAR_SECONDS = 3


class NodeTasks:
    """The tasks of one node."""

    def __init__(
        self,
        config: AgentConfig,
        inventory: Inventory,
        workspace: Workspace,
        children: Children,
        reporter: TaskReporter,
    ) -> None:
        self._settings = settings = config.settings
        self._inventory = inventory
        self._workspace = workspace
        self._reporter = reporter
        client_pipe = ClientPipe(workspace.scratch, self, reporter.send)
        self._guard = PortGuard(reporter.send)
        self._factory = ProcessFactory(config, inventory, workspace, children, client_pipe)
        samples = config.folder.samples(inventory.report.name)
        self._sampler = GpuSampler(inventory.report.name, inventory.cards, samples, reporter.send)
        self._intervals = settings.gpu_log_interval, settings.report_interval
        self._stager = Stager(settings.stage, workspace.stage)
        self._cluster = Cluster({})
        self.runs: set[TaskRun] = set()
        self._progressed: set[str] = set()
        self._signalled = False
        self._busy: set[str] = set()
        self._watching: asyncio.Future[None] | None = None
        self._used_gpus: set[str] = set()
        # The latest task of each slot, for `psboot exec`.
        self._contexts: dict[int, Context] = {}
        self._feeders: dict[str, CallFeeder] = {}
        self._is_first = config.identity.rank == 0
        usage = config.folder.task_samples(inventory.report.name)
        self._task_sampler = TaskSampler(self.runs, usage, reporter.send)

    def begin(self) -> None:
        self._factory.begin(self._reporter.note)
        in_background(self._task_sampler.run(*self._intervals))
        if self._settings.stage:
            self._sampler.start(*self._intervals)
            in_background(self._stage())

    def obey(self, order: messages.Order) -> None:  # noqa: C901, PLR0912 - a case for each order
        match order:
            case PackedCluster():
                self._cluster = order.unpack()
            case messages.Admit():
                self._guard.admit(order.networks)
            case messages.Check():
                in_background(self._check(order))
            case messages.Locate():
                in_background(self._locate(order))
            case messages.Start():
                self._start(order)
            case messages.Stop():
                for run in self._runs_of(*order.tasks):
                    run.stop(order.grace, is_deadline=order.is_deadline)
            case messages.PassOn():
                in_background(self.pass_on(order.signal))
            case messages.WatchWorkload() if not self._watching or self._watching.done():
                cards = self._inventory.cards
                self._watching = in_background(report_busy(self.runs, cards, self._busy.add))
            case messages.Freeze():
                in_background(self._freeze(order))
            case messages.Dump():
                for run in self._runs_of(*order.tasks):
                    run.dump()
            case messages.Kill():
                for run in self._runs_of(*order.tasks):
                    run.kill()
            case messages.Clear():
                in_background(self._clear(order.attempt))
            case calls.Calls() if feeder := self._feeders.get(order.worker):
                feeder.add(order.parts)

    async def serve_worker(
        self, worker: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Give an Executor's worker its calls, until its task has ended."""
        from psboot.agent.tasks.call_feeder import CallFeeder

        runs = [run for run in self.runs if calls.worker_id(run.task.name, run.attempt) == worker]
        if runs and self._settings.is_executor and worker not in self._feeders:
            feeder = self._feeders[worker] = CallFeeder(worker, writer, self._reporter.send)
            await feeder.serve(reader, runs[0].done)
            del self._feeders[worker]

    def expect_exits(self) -> None:
        """Count all further exits as requested: the agent's signal may have reached the tasks."""
        self._signalled = True
        for run in self.runs:
            run.expect_exit()

    async def pass_on(self, number: int) -> None:
        drivers = self._drivers()
        if drivers and not any(await in_thread(lambda: [run.pass_on(number) for run in drivers])):
            self._reporter.note(f"{signal_name(number)} was not passed on: no trainer handles it")

    def heartbeat(self) -> messages.Heartbeat:
        """Return a heartbeat with the tasks that were active or busy since the last call."""
        active, self._progressed = self._progressed, set()
        for run in self.runs:
            for pid in [pid for pid in run.paused if not procfs.stat(pid)]:
                self.take_pause(run.task.name, pid, "resumed")
            # Counting heartbeats leaves out the time for which the job is suspended.
            is_unattended = bool(run.paused) and not any(run.paused.values())
            waited = run.unattended_seconds + self._settings.heartbeat_interval
            run.unattended_seconds = waited if is_unattended else 0
        paused = {run.task.name: run.unattended_seconds for run in self.runs if run.paused}
        active |= paused.keys()
        busy = tuple(self._busy | active)
        self._busy.clear()
        for run in self.runs:
            # A task that waits for the preloading or its GPU has had no chance to print.
            if run.output.is_active or run.meter.started_at is None:
                run.output.is_active = False
                active.add(run.task.name)
        working = tuple(run.task.name for run in self.runs if run.progress.take_is_working())
        return messages.Heartbeat(time.time(), tuple(active), busy, paused, working)

    def exec_command(self, task: str, command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the argv and environment to run a command or a shell as a task. Raises Refused."""
        for context in reversed(self._contexts.values()):
            if context.task.name == task:
                shell = (
                    None if self._settings.container else self._inventory.environment.get("SHELL")
                )
                task_command, env = self._factory.command(context, command or [shell or "/bin/sh"])
                return list(task_command.argv), env
        raise Refused(f"{task} is not on {self._inventory.report.name} now. See `psboot status`.")

    async def stop_alone(self) -> None:
        """Stop the drivers with the grace, when the coordinator cannot be reached."""
        if drivers := self._drivers():
            for run in drivers:
                run.stop()
            await asyncio.wait([run.done for run in drivers], timeout=self._settings.grace + 5)

    async def close(self) -> None:
        self._stager.cancelled.set()
        if lasting := [run for run in self.runs if run.role.lasts]:
            for run in lasting:
                run.stop(min(self._settings.grace, _SIDECAR_SECONDS))
            await asyncio.wait([run.done for run in lasting], timeout=_SIDECAR_SECONDS)
        await _kill(list(self.runs), timeout=5)

    def _runs_of(self, *tasks: str) -> list[TaskRun]:
        return [run for run in self.runs if run.task.name in tasks]

    def _drivers(self) -> list[TaskRun]:
        return [run for run in self.runs if run.role.drives]

    def _start(self, order: messages.Start) -> None:
        stage_dir = self._stager.destination if self._settings.stage else ""
        cluster, scratch = order.cluster or self._cluster, self._workspace.scratch
        for task in order.tasks:
            self._sampler.assign(task.name, task.gpus)
            context = Context(
                task,
                cluster,
                order.attempt,
                order.node_workers,
                stage_dir,
                scratch,
                order.checkpoint,
            )
            self._contexts.pop(task.slot, None)
            self._contexts[task.slot] = context
            self._run(context)
        self._sampler.start(*self._intervals)

    def _run(self, context: Context) -> None:
        task = context.task
        earlier = [run.done for run in self.runs if run.task.name == task.name]
        # If another task uses the same GPU, its memory cannot be expected to become free.
        shared = {
            gpu
            for run in self.runs
            if run.task.name != task.name and run.processes
            for gpu in run.task.gpus
        }
        gpus = self._used_gpus.intersection(task.gpus) - shared
        ready = (
            in_background(self._wait_for_predecessors(earlier, gpus)) if earlier or gpus else None
        )
        role = framework_of(self._settings).role_of(task)
        if closes_ports(self._settings) and role.is_in_framework:
            self._guard.close_port(self._inventory.ports.holder(task.slot))
        run = TaskRun(self._factory, context, self._reporter, ready)
        run.progress.on_steps = self._task_sampler.wake
        self.runs.add(run)
        self._used_gpus.update(task.gpus)
        self._task_sampler.wake()
        run.done.add_done_callback(lambda _: self._forget(run))
        if self._signalled:
            run.kill()

    async def _wait_for_predecessors(
        self, earlier: list["asyncio.Future[None]"], gpus: set[str]
    ) -> None:
        """Wait until earlier tasks have released a task's port and GPU memory."""
        if earlier:
            await asyncio.wait(earlier)
        if gpus:
            await self._factory.health.memory_cleared(gpus, self._reporter.note)

    async def _check(self, order: messages.Check) -> None:
        if self._settings.snapshot_root:
            updating = in_background(self._update_snapshot(is_restart=order.reloads))
            if order.reloads:  # A sweep starts its trials without waiting for our answer.
                self._factory.warm = updating
            await updating
        if order.reloads:
            self._factory.begin(self._reporter.note)
        faults, warnings = await self._factory.health.read_in_time()
        for warning in warnings:
            self._reporter.send(warning)
        is_first = self._is_first and not self._settings.trial_count
        found = await in_thread(find_checkpoints, self._settings) if is_first else Checkpoints()
        self._reporter.send(messages.Checked(order.attempt, faults, found))

    async def _update_snapshot(self, *, is_restart: bool) -> None:
        from psboot.runs.snapshots.update import update_copy

        for note in await in_thread(
            lambda: update_copy(self._settings, is_first=self._is_first, is_restart=is_restart)
        ):
            self._reporter.send(note)

    async def _locate(self, order: messages.Locate) -> None:
        found = await in_thread(find_checkpoints, self._settings, order.task, order.skips)
        self._reporter.send(messages.Located(order.task.name, order.attempt, found))

    def _forget(self, run: TaskRun) -> None:
        self.runs.discard(run)
        if all(other.task.name != run.task.name for other in self.runs):
            self._sampler.unassign(run.task.name)

    def take_ready(self, task: str, attempt: int) -> None:
        if "notify" in ([run.ready_mode for run in self._runs_of(task)] or [self._settings.ready]):
            self._reporter.send(events.TaskReady(task, attempt))

    def take_progress(self, task: str, steps: list[int], reports: list[Report]) -> None:
        self._progressed.add(task)
        for run in self._runs_of(task):
            if run.meter.started_at is not None:
                run.progress.take_told(steps, reports)

    def take_death(self, task: str, pid: int) -> None:
        for run in self._runs_of(task):
            in_background(run.await_exit_after_error(pid))

    def take_pause(self, task: str, pid: int, change: str) -> None:
        """Note that a process is "paused" in `breakpoint()`, "attached" or "resumed"."""
        for run in self._runs_of(task):
            was_paused = bool(run.paused)
            run.paused[pid] = change == "attached"
            if change == "resumed":
                del run.paused[pid]
            if was_paused != bool(run.paused):
                self._reporter.send(events.TaskPaused(task, run.task.node, not was_paused))

    async def _freeze(self, order: messages.Freeze) -> None:
        await asyncio.gather(*(run.freeze() for run in self._runs_of(*order.tasks)))
        self._reporter.send(messages.Frozen(order.tasks, order.attempt))

    async def _clear(self, attempt: int) -> None:
        await _kill([run for run in self.runs if not run.role.lasts], timeout=None)
        if await self._factory.children.kill_all(helpers_too=False):
            return  # Without Cleared, the coordinator reports this node as stuck.
        self._inventory.ports.renew(first_too=framework_of(self._settings).fresh_ports_on_restart)
        if self._sampler.has_started:  # An idle spare has nothing to report.
            await in_thread(self._sampler.sampled_once.wait, 2)
        self._reporter.send(messages.Cleared(attempt, self._inventory.ports.numbers))

    async def _stage(self) -> None:
        node, send = self._inventory.report.name, self._reporter.send
        try:
            total = await in_thread(
                self._stager.copy, lambda done, total: send(events.Staging(node, done, total))
            )
        except Refused as error:
            send(messages.NodeFailed(str(error)))
        else:
            for note in self._stager.notes:
                self._reporter.note(note)
            send(events.Staging(node, total, total, finished=True))


async def _kill(runs: list[TaskRun], timeout: float | None) -> None:
    for run in runs:
        run.kill()
    if runs:
        await asyncio.wait([run.done for run in runs], timeout=timeout)
