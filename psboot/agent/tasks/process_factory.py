"""Starting a task's process: forked by the preloader where possible, and otherwise spawned."""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from psboot.agent.agent_config import AgentConfig
from psboot.agent.inventory import Inventory
from psboot.agent.processes.children import Child, Children
from psboot.agent.processes.spawn import spawn
from psboot.agent.tasks.client_pipe import ClientPipe
from psboot.agent.workspace import Workspace
from psboot.base import procfs
from psboot.base.signals import USER_SIGNALS
from psboot.base.threads import in_thread
from psboot.hardware.port_guard import SHARES_PORT
from psboot.plan.binding import Binding, thread_variables
from psboot.plan.command import CARD_ORDER, Command, default_variables, task_command
from psboot.plan.container import contained, forced_in, mount_option
from psboot.plan.frameworks import framework_of
from psboot.plan.hook import HOOK
from psboot.plan.roles import Role, Stage
from psboot.plan.tasks import Context
from psboot.runs.folder import write_atomically

if TYPE_CHECKING:
    from psboot.agent.preload.node_preloading import NodePreloading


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
        self._config, self.settings = config, config.settings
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
        self._preloading: NodePreloading | None = None
        self._note: Callable[[str], object] = print

    def begin(self, note: Callable[[str], object]) -> None:
        """Start preloading, if it was asked for. A second call imports everything anew."""
        self._note = note
        if not self.settings.preload or self.settings.container:
            return
        from psboot.agent.preload.node_preloading import NodePreloading

        if self._preloading:
            self._preloading.close()
        self._preloading = NodePreloading(
            self._config,
            self._inventory,
            self.children,
            environment=self._common_environment,
            scratch=self._workspace.scratch,
            note=note,
        )
        self.warm = self._preloading.warm

    def _common_environment(self, binding: Binding) -> dict[str, str]:
        """Return the variables that all tasks with this binding have, with all the node's GPUs."""
        inherited = self._inventory.environment
        env = {
            **inherited,
            **default_variables(self.settings, inherited),
            **self._thread_variables(binding),
            **_compile_caches(self._workspace.scratch, inherited | dict(self.settings.env)),
            **CARD_ORDER,
            "CUDA_VISIBLE_DEVICES": ",".join(self._inventory.report.gpus),
            # The padding leaves room for a forked task to overwrite this with its marker.
            procfs.MARKER: self._workspace.marker.ljust(80, "."),
        }
        return _with_hook(self._inventory.visible.pinned(env))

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
        shield, preloading = _shield(role), None if role.command else self._preloading
        if preloading and (
            pid := preloading.fork(context.task.slot, command.argv, env, out, binding, shield)
        ):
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
