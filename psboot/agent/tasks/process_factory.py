"""Turns a task into a process: forked where preloading allows, else the plain way."""

import asyncio
import os
from collections.abc import Callable

from psboot.agent.briefing import Briefing
from psboot.agent.inventory import Inventory
from psboot.agent.preload.preloader import Preloader
from psboot.agent.processes.children import Child, Children
from psboot.agent.processes.output import Output
from psboot.agent.processes.spawn import spawn
from psboot.agent.tasks.notices import Notices
from psboot.agent.workspace import Workspace
from psboot.base import procfs
from psboot.base.threads import in_background, in_thread
from psboot.plan.binding import thread_variables
from psboot.plan.command import default_variables, task_command
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import Context
from psboot.runs.folder import write_atomically


class ProcessFactory:
    """Makes the processes of a node's tasks. `warm` completes when tasks can start."""

    def __init__(
        self,
        briefing: Briefing,
        inventory: Inventory,
        workspace: Workspace,
        children: Children,
        notices: Notices,
    ) -> None:
        self.settings = briefing.settings
        self.folder = briefing.folder
        self.cards = inventory.cards
        self.children = children
        self.notices = notices
        self.warm: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.warm.set_result(None)
        self._inventory = inventory
        self._workspace = workspace
        self._preloader: Preloader | None = None
        self._note: Callable[[str], object] = print

    def begin(self, log: str, note: Callable[[str], object]) -> None:
        """Start preloading, if it was asked for."""
        self._note = note
        if not self.settings.preload:
            return
        inherited = self._inventory.environment
        # Libraries size their thread pools at import, so give them a worker's share.
        share = next(
            binding
            for slot, binding in zip(self._inventory.slots, self._inventory.bindings, strict=True)
            if not slot.role.is_passive
        )
        env = {
            **inherited,
            **default_variables(self.settings, inherited),
            **thread_variables(share, inherited),
            "CUDA_VISIBLE_DEVICES": ",".join(self._inventory.report.gpus),
            # With room for a forked task to write its own.
            procfs.MARKER: self._workspace.marker.ljust(80, "."),
        }
        env = self._inventory.visible.pinned(env)
        self._preloader = Preloader(self.children, note)
        command, modules = self.settings.command, self.settings.preload
        self.warm = in_background(
            self._preloader.start(command, modules, env, Output(log, "", note))
        )

    def marker(self, context: Context) -> str:
        return f"{self._workspace.marker}/{context.task.name}/{context.attempt}/"

    async def start(self, context: Context, out: int, *, shielded: bool) -> Child:
        """Raises OSError or Refused."""
        return await self.children.adopt(
            in_thread(lambda: self._start(context, out, shielded=shielded))
        )

    def _start(self, context: Context, out: int, *, shielded: bool) -> int:
        inherited, binding = (
            self._inventory.environment,
            self._inventory.bindings[context.task.slot],
        )
        command = task_command(self.settings, context, inherited)
        if framework_of(self.settings).uses_tf_config and "TF_CONFIG" not in command.variables:
            self._note("TF_CONFIG is left unset: it would pass Linux's limit of 128 KiB")
        for path, content in command.files.items():
            if os.path.dirname(path) == self._workspace.scratch:
                write_atomically(path, os.fsencode(content))
            else:  # The trainer may have a file of that name by now.
                self.folder.write_if_missing(path, os.fsencode(content))
        env = {
            **{name: value for name, value in inherited.items() if name != "TF_CONFIG"},
            **thread_variables(binding, inherited),
            **command.variables,
            **self.notices.variable(context.task.name, context.attempt),
            procfs.MARKER: self.marker(context),
        }
        env = self._inventory.visible.pinned(env)
        if self._preloader and (
            pid := self._preloader.fork(command.argv, env, out, binding, shielded=shielded)
        ):
            return pid
        return spawn(command.argv, env, {1: out, 2: out}, binding, shielded=shielded)
