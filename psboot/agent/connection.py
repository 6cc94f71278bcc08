"""An agent's connection to the coordinator: joining, heartbeats, signals and leaving."""

import asyncio
import os
import signal
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from psboot.agent.agent_config import AgentConfig
from psboot.agent.checkpoint_search import find_checkpoints
from psboot.agent.control_socket import ControlSocket
from psboot.agent.inventory import inherited, take_inventory
from psboot.agent.processes.children import Children
from psboot.agent.processes.signal_probe import SignalProbe
from psboot.agent.tasks.node_tasks import NodeTasks
from psboot.agent.tasks.task_run import TaskReporter
from psboot.agent.workspace import Workspace, make_locked_folder
from psboot.base import procfs
from psboot.base.clock import Clock
from psboot.base.errors import Refused
from psboot.base.signals import CANCEL_SIGNAL, STOP_SIGNALS, USER_SIGNALS
from psboot.base.text import signal_name
from psboot.base.threads import in_background, in_thread
from psboot.plan.tasks import Checkpoints
from psboot.protocol import events, messages
from psboot.spec.paths import RunPaths
from psboot.transport import wire
from psboot.transport.client import Client

if TYPE_CHECKING:
    from psboot.agent.coordinator_host import CoordinatorHost


class Connection:
    """Passes the coordinator's orders to the node's tasks, and sends their messages back.

    Only the first node has a `host`, which takes the chief's output and an Executor's caller.
    """

    def __init__(
        self,
        config: AgentConfig,
        workspace: Workspace,
        children: Children,
        host: "CoordinatorHost | None",
    ) -> None:
        self._config = config
        self._settings = config.settings
        self._workspace = workspace
        self._children = children
        self._loop = loop = asyncio.get_running_loop()
        hello = messages.Hello(config.launch, config.identity.name)
        self._link = Client(hello, config.credentials, self._obey, self._settings.all_nodes)
        self._serve_caller = host.serve_caller if host else None
        show_here = host.show if host else lambda text: self._link.send(events.Output(text))
        self._reporter = TaskReporter(
            send=lambda message: loop.call_soon_threadsafe(self._link.send, message),
            show=lambda text: loop.call_soon_threadsafe(show_here, text),
            is_step_stopping=self._is_step_stopping,
        )
        self._tasks: NodeTasks | None = None
        # Its result is None after the order Finish, or else the reason why the agent gives up.
        self._leaving: asyncio.Future[str | None] = loop.create_future()
        self.signalled = asyncio.Event()
        self._signal_probe = SignalProbe(children)

    async def run(self, coordinator_port: int | None) -> str | None:
        """Serve until the run ends. Returns None after the order Finish, or else the problem."""
        ports = (
            [coordinator_port]
            if coordinator_port
            else wire.candidate_ports(self._config.launch, self._settings.control_ports)
        )
        coordinator, host = await asyncio.wrap_future(self._config.hosts)
        for work in (self._link.run(coordinator, ports), self._join(host), self._send_heartbeats()):
            in_background(work)
        if not self._settings.on_one_host:
            in_background(self._stop_if_replaced())
        problem = await self._leaving
        if self._tasks:
            if problem:
                await self._tasks.stop_alone()
            await self._tasks.close()
        return problem

    def on_signal(self, number: int) -> None:
        if number in USER_SIGNALS:
            in_background(self._pass_on(number))
            return
        if self._tasks:
            self._tasks.expect_exits()
        may_go_alone = self._settings.survives_node_loss and self._config.identity.rank > 0
        if number != CANCEL_SIGNAL and not self.signalled.is_set() and not may_go_alone:
            self._link.send(events.Note(f"stopping: an agent got {signal_name(number)}"))
        self.signalled.set()
        self._link.send(messages.Interrupt("cancel" if number == CANCEL_SIGNAL else "signal"))
        if self._link.last_heard and not self._link.connected:
            self._leave_without_coordinator()

    def leave(self, problem: str | None) -> None:
        if not self._leaving.done():
            self._leaving.set_result(problem)

    async def _is_step_stopping(self) -> bool:
        is_stopping = await self._signal_probe.got_term()
        if (
            is_stopping and not self.signalled.is_set()
        ):  # The coordinator must hear this before the exit.
            self.on_signal(signal.SIGTERM)
        return is_stopping

    async def _pass_on(self, number: int) -> None:
        if self._tasks and not await self._signal_probe.also_got(number):
            await self._tasks.pass_on(number)

    def _obey(self, order: messages.Order) -> None:
        if isinstance(order, messages.Finish):
            self.leave(None)
        elif self._tasks:
            self._tasks.obey(order)

    async def _join(self, host: str) -> None:
        config, workspace = self._config, self._workspace
        try:
            make_locked_folder(workspace.scratch)
            notes = list(map(events.Note, await in_thread(workspace.remove_abandoned)))
            if config.identity.job_id:
                await self._signal_probe.start()
            if self._settings.snapshot_root and config.identity.rank == 0:
                from psboot.runs.snapshots.update import update_copy

                notes += await in_thread(lambda: update_copy(self._settings, is_first=True))
            environment = await self._set_up(self._starting_environment())
            if environment is None:
                return
            config = self._config
            inventory = await in_thread(take_inventory, config, host, environment)
            is_first = config.identity.rank == 0 and not self._settings.trial_count
            found = await in_thread(find_checkpoints, self._settings) if is_first else Checkpoints()
            self._tasks = NodeTasks(config, inventory, workspace, self._children, self._reporter)
        except (OSError, Refused) as error:
            self._link.send(messages.NodeFailed(str(error)))
            return
        if self.signalled.is_set():
            return
        self._link.send(messages.Joined(inventory.report, time.time(), workspace.scratch, found))
        for note in (*notes, *inventory.notes):
            self._link.send(note)
        self._tasks.begin()
        await ControlSocket(
            workspace.scratch,
            self._tasks,
            lambda: self._link.send(messages.Restart()),
            self._serve_caller,
        ).open()

    def _starting_environment(self) -> dict[str, str]:
        environment = inherited(self._config.environ)
        if self._settings.snapshot_root and "SLURM_SUBMIT_DIR" in environment:
            environment["SLURM_SUBMIT_DIR"] = self._settings.work_dir  # Job scripts cd to it.
        return environment

    async def _set_up(self, environment: dict[str, str]) -> dict[str, str] | None:
        """Return the environment that `--setup` leaves, or report its failure."""
        config, settings = self._config, self._settings
        if not settings.setup:
            return environment
        from psboot.agent.setup_lines import Setup, SetupError

        name = config.identity.name
        shown = RunPaths(settings.run_dir).setup_log(name)
        self._setup = Setup(settings.setup, self._children, config.folder.setup_log(name), shown)
        marked = {**environment, procfs.MARKER: f"{self._workspace.marker}/setup/"}
        try:
            # Time out just before the coordinator does, which could not name the cause.
            folder, final_environment = await self._setup.run(
                marked,
                max(settings.ready_timeout / 2, settings.ready_timeout - 5),
                self._reporter.note,
            )
        except SetupError as error:
            self._link.send(error.failed)
            return None
        if settings.snapshot_root:
            from psboot.runs.snapshots.update import copy_of_folder

            folder = await in_thread(copy_of_folder, settings, folder)
        if not await in_thread(os.path.samefile, folder, "."):
            os.chdir(folder)
            self._settings = replace(settings, work_dir=folder)
            self._config = replace(config, settings=self._settings)
        return final_environment

    async def _send_heartbeats(self) -> None:
        settings, link = self._settings, self._link
        interval = settings.heartbeat_interval
        patience = max(settings.node_timeout / 4, 1.75 * interval)
        clock = Clock(time.monotonic(), interval)
        heard_at = dialled_at = clock.now
        last_heard = None
        while True:
            link.beat(self._tasks.heartbeat() if self._tasks else messages.Heartbeat(time.time()))
            await asyncio.sleep(interval)
            clock.advance(time.monotonic())
            if link.last_heard and link.last_heard != last_heard:
                last_heard, heard_at = link.last_heard, clock.from_real(link.last_heard)
            limit = settings.node_timeout if last_heard else settings.ready_timeout
            if clock.has_passed(heard_at + limit):
                self.leave(f"no word from the coordinator on {self._first_node} for {limit:g} s")
            elif self.signalled.is_set() and not link.connected:
                self._leave_without_coordinator()
            elif last_heard and clock.has_passed(max(heard_at, dialled_at) + patience):
                dialled_at = clock.now
                link.redial()

    async def _stop_if_replaced(self) -> None:
        """While the coordinator is silent, look in the run folder for a launch that has taken over."""
        config, link = self._config, self._link
        while True:
            await asyncio.sleep(1)
            silence = time.monotonic() - (link.last_heard or time.monotonic())
            if silence > 2 * self._settings.heartbeat_interval and await in_thread(
                config.folder.is_replaced, config.launch
            ):
                for run in self._tasks.runs if self._tasks else ():
                    run.kill()
                self.signalled.set()
                self.leave("the run has gone on without this node")
                return

    def _leave_without_coordinator(self) -> None:
        self.leave(f"told to stop while the coordinator on {self._first_node} is away")

    @property
    def _first_node(self) -> str:
        return self._config.identity.names[0]


def forward_signals(connection: Connection, children: Children) -> None:
    """Turn the signals that every thread blocks into calls on the event loop."""
    loop = asyncio.get_running_loop()

    def wait() -> None:
        while True:
            number = signal.sigwait({*STOP_SIGNALS, *USER_SIGNALS, signal.SIGCHLD})
            if number == signal.SIGCHLD:
                loop.call_soon_threadsafe(children.reap)
            else:
                loop.call_soon_threadsafe(connection.on_signal, number)

    in_background(in_thread(wait))
