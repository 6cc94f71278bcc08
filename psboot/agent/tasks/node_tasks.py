"""Carries out the coordinator's orders on one node."""

import asyncio
import time
from collections.abc import Iterable

from psboot.agent.briefing import Briefing
from psboot.agent.hardware.sampler import Sampler
from psboot.agent.inventory import Inventory
from psboot.agent.processes.children import Children
from psboot.agent.staging import Stager
from psboot.agent.tasks.notices import Notices
from psboot.agent.tasks.process_factory import ProcessFactory
from psboot.agent.tasks.task_run import Outlets, TaskRun
from psboot.agent.tasks.workload import report_busy
from psboot.agent.workspace import Workspace
from psboot.base.errors import Refused
from psboot.base.text import signal_name
from psboot.base.threads import in_background, in_thread
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import ranked_gpus
from psboot.plan.tasks import Cluster, Context, Task
from psboot.protocol import events, messages


class NodeTasks:
    """The tasks of one node."""

    def __init__(
        self,
        briefing: Briefing,
        inventory: Inventory,
        workspace: Workspace,
        children: Children,
        outlets: Outlets,
    ) -> None:
        self._settings = settings = briefing.settings
        self._inventory = inventory
        self._workspace = workspace
        self._outlets = outlets
        notices = Notices(workspace.scratch, self._noticed)
        self._factory = ProcessFactory(briefing, inventory, workspace, children, notices)
        samples = briefing.folder.samples(inventory.report.name)
        self._sampler = Sampler(inventory.report.name, inventory.cards, samples, outlets.send)
        self._stager = Stager(settings.stage, workspace.stage)
        self._cluster = Cluster({}, 0)
        self._runs: set[TaskRun] = set()
        self._held: Context | None = None
        self._progressed: set[str] = set()
        self._signalled = False
        self._busy: set[str] = set()

    def begin(self, log: str) -> None:
        self._factory.begin(log, self._outlets.note)
        if self._settings.stage:
            self._sampler.start(self._settings.gpu_log_interval)
            in_background(self._stage())

    def obey(self, order: messages.Order) -> None:
        match order:
            case Cluster():
                self._cluster = order
            case messages.Start():
                self._start(order)
            case messages.Release() if self._held:
                self._run(self._held)
            case messages.Stop():
                for run in _named(order.task, self._drivers()):
                    run.stop(order.grace)
            case messages.PassOn():
                in_background(self.pass_on(order.signal))
            case messages.WatchWorkload():
                in_background(report_busy(self._runs, self._busy.add))
            case messages.Freeze():
                in_background(self._freeze(order.attempt))
            case messages.Dump():
                for run in _named(order.task, self._runs):
                    run.dump()
            case messages.Clear():
                in_background(self._clear(order.attempt))

    def expect_exits(self) -> None:
        """Take no more exits at face value: the signal that we got may have reached the tasks."""
        self._signalled = True
        for run in self._runs:
            run.expect_exit()

    async def pass_on(self, number: int) -> None:
        drivers = self._drivers()
        if drivers and not any(await in_thread(lambda: [run.pass_on(number) for run in drivers])):
            self._outlets.note(f"{signal_name(number)} was not passed on: no trainer handles it")

    def heartbeat(self) -> messages.Heartbeat:
        """Name the tasks that showed life, and those that worked, since the last call."""
        active, self._progressed = self._progressed, set()
        busy = tuple(self._busy | active)
        self._busy.clear()
        for run in self._runs:
            # A task that waits for the preloading has had no chance to print.
            if run.output.is_active or not self._factory.warm.done():
                run.output.is_active = False
                active.add(run.task.name)
        return messages.Heartbeat(time.time(), tuple(active), busy)

    async def stop_alone(self) -> None:
        """Stop the drivers in good order, with no coordinator to say so."""
        self.obey(messages.Stop())
        if drivers := [run.done for run in self._drivers()]:
            await asyncio.wait(drivers, timeout=self._settings.grace + 5)

    async def close(self) -> None:
        self._stager.cancelled.set()
        await self._kill_tasks(timeout=5)

    def _drivers(self) -> list[TaskRun]:
        return [run for run in self._runs if run.role.drives]

    def _start(self, order: messages.Start) -> None:
        for task in order.tasks:
            self._sampler.assign(task.name, task.gpus)
            context = self._context(task, order.attempt)
            if task.name == order.held:
                self._held = context
            else:
                self._run(context)
        self._sampler.start(self._settings.gpu_log_interval)

    def _context(self, task: Task, attempt: int) -> Context:
        workers = ranked_gpus(self._inventory.slots)
        stage_dir = self._stager.destination if self._settings.stage else ""
        return Context(task, self._cluster, attempt, workers, stage_dir, self._workspace.scratch)

    def _run(self, context: Context) -> None:
        run = TaskRun(self._factory, context, self._outlets)
        self._runs.add(run)
        run.done.add_done_callback(lambda _: self._forget(run))
        if self._signalled:
            run.kill()

    def _forget(self, run: TaskRun) -> None:
        self._runs.discard(run)
        if all(other.task.name != run.task.name for other in self._runs):
            self._sampler.unassign(run.task.name)

    def _noticed(self, notice: events.TaskReady | events.Progress) -> None:
        if isinstance(notice, events.Progress):
            self._progressed.add(notice.task)
        if isinstance(notice, events.Progress) or self._settings.ready == "notify":
            self._outlets.send(notice)

    async def _freeze(self, attempt: int) -> None:
        await asyncio.gather(*(run.freeze() for run in self._runs))
        self._outlets.send(messages.Frozen(attempt))

    async def _kill_tasks(self, timeout: float | None) -> None:
        for run in self._runs:
            run.kill()
        if self._runs:
            await asyncio.wait([run.done for run in self._runs], timeout=timeout)

    async def _clear(self, attempt: int) -> None:
        self._held = None
        await self._kill_tasks(timeout=None)
        if await self._factory.children.kill_all(helpers_too=False):
            return  # The coordinator will name this node.
        if framework_of(self._settings).fresh_ports_on_restart:
            self._inventory.ports.renew_first()
        self._sampler.start(self._settings.gpu_log_interval)
        await in_thread(self._sampler.sampled_once.wait, 2)
        self._outlets.send(messages.Cleared(attempt, self._inventory.ports.numbers))

    async def _stage(self) -> None:
        node, send = self._inventory.report.name, self._outlets.send
        try:
            total = await in_thread(
                self._stager.copy, lambda done, total: send(events.Staging(node, done, total))
            )
        except Refused as error:
            send(messages.NodeFailed(str(error)))
        else:
            for note in self._stager.notes:
                self._outlets.note(note)
            send(events.Staging(node, total, total, finished=True))


def _named(name: str, runs: Iterable[TaskRun]) -> list[TaskRun]:
    """Return the runs of one task, or all if `name` is empty."""
    return [run for run in runs if name in ("", run.task.name)]
