"""Starting a task's process: forked by the preloader where possible, and otherwise spawned."""

import asyncio
import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from psboot.agent.agent_config import AgentConfig
from psboot.agent.inventory import Inventory
from psboot.agent.processes.children import Child, Children
from psboot.agent.processes.output import Output
from psboot.agent.processes.spawn import spawn
from psboot.agent.tasks.client_pipe import ClientPipe
from psboot.agent.workspace import Workspace
from psboot.base import procfs
from psboot.base.signals import USER_SIGNALS
from psboot.base.threads import in_background, in_thread
from psboot.hardware.port_guard import SHARES_PORT
from psboot.plan.binding import Binding, thread_variables
from psboot.plan.command import Command, default_variables, task_command
from psboot.plan.container import contained, forced_in, mount_option
from psboot.plan.frameworks import framework_of
from psboot.plan.hook import HOOK
from psboot.plan.roles import Role, Stage
from psboot.plan.tasks import Context
from psboot.runs.folder import write_atomically
from psboot.spec.settings import MIN_PATIENCE_SECONDS

if TYPE_CHECKING:
    from psboot.agent.preload.preloader import Preloader


class ProcessFactory:
    """Makes the processes of a node's tasks. `warm` completes when tasks can start."""

    def __init__(
        self,
        config: AgentConfig,
        inventory: Inventory,
        workspace: Workspace,
        children: Children,
        client_pipe: ClientPipe,
    ) -> None:
        self.settings = config.settings
        self.folder = config.folder
        self.health, self.memory = inventory.health, inventory.memory
        self.memory_limit = inventory.report.memory
        self.ports = inventory.ports
        self.children = children
        self.client_pipe = client_pipe
        self.warm: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.warm.set_result(None)
        self._inventory = inventory
        self._workspace = workspace
        self._preloader: Preloader | None = None
        self._note: Callable[[str], object] = print

    def begin(self, log: str, note: Callable[[str], object]) -> None:
        """Start preloading, if it was asked for. A second call imports everything anew."""
        self._note = note
        slots = zip(self._inventory.slots, self._inventory.bindings, strict=True)
        shares = sorted(slots, key=lambda pair: pair[0].role.is_passive)
        has_trainers = any(not slot.role.command for slot, _ in shares)
        if not self.settings.preload or self.settings.container or not has_trainers:
            return
        from psboot.agent.preload.preloader import Preloader

        if self._preloader:
            self._preloader.close()
        inherited = self._inventory.environment
        # Libraries size their thread pools at import, so give them a worker's share.
        share = shares[0][1]
        env = {
            **inherited,
            **default_variables(self.settings, inherited),
            **self._thread_variables(share),
            "CUDA_VISIBLE_DEVICES": ",".join(self._inventory.report.gpus),
            # The padding leaves room for a forked task to overwrite this with its marker.
            procfs.MARKER: self._workspace.marker.ljust(80, "."),
        }
        env = _with_hook(self._inventory.visible.pinned(env))
        hang_timeout = max(self.settings.hang_timeout or math.inf, MIN_PATIENCE_SECONDS)
        seconds = min(self.settings.ready_timeout, hang_timeout)
        self._preloader = Preloader(self.children, note, seconds)
        command, modules = self.settings.command, self.settings.preload
        self.warm = in_background(
            self._preloader.start(command, modules, env, Output(log, "", note))
        )

    def marker(self, context: Context) -> str:
        return f"{self._workspace.marker}/{context.task.name}/{context.attempt}/"

    async def start(self, context: Context, out: int) -> Child:
        """Start a task's process, with its output going to `out`. Raises OSError or Refused."""
        role = framework_of(self.settings).role_of(context.task)
        if role.lasts:
            self.children.lasting_markers.add(self.marker(context))
        starting = in_thread(self._start, context, role, out)
        return await self.children.adopt(starting, is_helper=role.lasts)

    def command(
        self, context: Context, instead: Sequence[str] = ()
    ) -> tuple[Command, dict[str, str]]:
        """Return a task's command, or `instead` in its place, and its whole environment."""
        inventory, inherited = self._inventory, self._inventory.environment
        binding = inventory.bindings[context.task.slot]
        gpu_option = (
            "--rocm" if "ROCR_VISIBLE_DEVICES" in inventory.visible.other_variables else "--nv"
        )
        runtime = (*inventory.runtime, *([gpu_option] if context.task.gpus else []))
        sharers = self.settings.all_nodes if self.settings.on_one_host else 1
        context = replace(
            context,
            cpus=binding.threads,
            node_cpus=max(1, inventory.report.cpus // sharers),
            node_memory=self.memory_limit and self.memory_limit // sharers,
            extra_ports=inventory.ports.extra,
            runtime=(*runtime, mount_option(HOOK)),
        )
        command = task_command(self.settings, context, inherited)
        if instead:
            argv = (
                contained(self.settings, context, instead) if self.settings.container else instead
            )
            command = replace(command, argv=tuple(argv))
        dropped = (*command.dropped, "TF_CONFIG=")
        task_variables = {
            **self._thread_variables(binding),
            **_compile_caches(self._workspace.scratch, {**inherited, **command.variables}),
            **command.variables,
            **self.client_pipe.variable(context.task.name, context.attempt),
            procfs.MARKER: self.marker(context),
        }
        kept = {
            name: text for name, text in inherited.items() if not f"{name}=".startswith(dropped)
        }
        if instead:  # The command is not part of the task, and must not report as the task.
            del task_variables["PSBOOT_NOTIFY"], task_variables[procfs.MARKER]
        env = inventory.visible.pinned(
            kept | task_variables if instead else _with_hook(kept | task_variables)
        )
        if self.settings.container:
            forced = [*task_variables, *inventory.visible.other_variables]
            forced += env.keys() & {SHARES_PORT, "HIP_VISIBLE_DEVICES"}
            env |= forced_in(runtime[0], env, forced)
        return command, env

    def _thread_variables(self, binding: Binding) -> dict[str, str]:
        if framework_of(self.settings).divides_nodes:
            return {}
        return thread_variables(binding, self._inventory.environment)

    def _start(self, context: Context, role: Role, out: int) -> int:
        (command, env), binding = self.command(context), self._inventory.bindings[context.task.slot]
        needs_config = framework_of(self.settings).uses_tf_config and role.is_in_framework
        if needs_config and "TF_CONFIG" not in command.variables:
            self._note("TF_CONFIG is left unset: it would pass Linux's limit of 128 KiB")
        for path, content in command.files.items():
            if os.path.dirname(path) == self._workspace.scratch:
                write_atomically(path, os.fsencode(content))
            else:  # The trainer may have a file of that name by now.
                self.folder.write_if_missing(path, os.fsencode(content))
        if role.stage is Stage.FIRST:
            self.ports.hand_over(context.task.slot)
        is_trainer, shield = not role.command, _shield(role)
        preloader = self._preloader if is_trainer else None
        if preloader and (pid := preloader.fork(command.argv, env, out, binding, shield)):
            return pid
        return spawn(command.argv, env, {1: out, 2: out}, binding, shield)


def _compile_caches(scratch: str, env: Mapping[str, str]) -> dict[str, str]:
    """Keep compiled kernels on the node's own disk, where a restart finds them again."""
    chosen = {"TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR"} & env.keys()
    if chosen or os.statvfs(scratch).f_flag & os.ST_NOEXEC:  # The kernels are shared libraries.
        return {}
    return {
        "TRITON_CACHE_DIR": f"{scratch}/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
    }


def _with_hook(env: dict[str, str]) -> dict[str, str]:
    if env.get("PSBOOT_NO_HOOK"):
        return env
    return env | {"PYTHONPATH": ":".join(filter(None, (HOOK, env.get("PYTHONPATH"))))}


def _shield(role: Role) -> set[int]:
    """Return the signals that a task must survive. A server stays up so that the chief can save."""
    if role.drives:
        return set()
    takes_term = role.is_observer or role.runs_trainer_code
    return {*USER_SIGNALS} if takes_term else {signal.SIGTERM, *USER_SIGNALS}
