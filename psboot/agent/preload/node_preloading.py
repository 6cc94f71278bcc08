"""Decides which fork servers a node has, and for how long."""

import asyncio
import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from psboot.agent.agent_config import AgentConfig
from psboot.agent.inventory import Inventory
from psboot.agent.preload.automatic import AUTO
from psboot.agent.preload.preloader import PRELOAD_IS_OFF, READ_AT_START, Preloader
from psboot.agent.preload.server_plan import ServerPlan
from psboot.agent.preload.wrappers import PROJECT_FILES
from psboot.agent.processes.children import Children
from psboot.agent.processes.output import Output
from psboot.base import procfs
from psboot.base.threads import in_background, in_thread
from psboot.hardware.visibility import CUDA
from psboot.plan.binding import Binding
from psboot.plan.frameworks import framework_of
from psboot.plan.placeholders import names_in
from psboot.plan.python_command import PythonCommand, parse_wrapped_python
from psboot.spec.settings import MIN_PATIENCE_SECONDS

# psboot gives each task its own value of these.
_VARYING = (
    r"PSBOOT_(?!SNAPSHOT)\w+|(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_\w+|TF_CONFIG|SLURM_(PROCID|LOCALID)|(CUDA|ROCR|HIP)_VISIBLE_DEVICES"
    r"|JAX_(COORDINATOR_ADDRESS|LOCAL_DEVICE_IDS)"
)
# Libraries may read these at import where that cannot be seen: in C, or by their prefix.
_READ_UNSEEN = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "DNNL_", "ONEDNN_", "ATEN_", "C10_"),
    *("TORCH", "PYTORCH_", "TF_", "XLA_", "CUDA_", "HSA_", "GLOG_", "GRPC_", "TQDM_", "FSSPEC_"),
)
# With one of these, OpenMP fixes its threads' CPUs when it is loaded.
_OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# A server takes a few hundred MB. It goes once the job's processes hold this share of their limit.
_MEMORY_SHARE, _MIN_MEMORY_BYTES = 0.75, 2 * 1024**3
_FASTEST_GROWTH = 4 * 1024**3  # Bytes a second.


class NodePreloading:
    """The fork servers of one node. `warm` completes when tasks can start.

    Libraries size their thread pools at import, so under `auto` each size has a server of its own.
    `environment` returns the variables that all tasks with a binding have.
    """

    def __init__(  # noqa: PLR0913
        self,
        config: AgentConfig,
        inventory: Inventory,
        children: Children,
        *,
        environment: Callable[[Binding], dict[str, str]],
        scratch: str,
        note: Callable[[str], object],
    ) -> None:
        self._settings = settings = config.settings
        self._inventory, self._children = inventory, children
        self._environment, self._scratch, self._log = environment, scratch, config.log("out")
        self._warn = note
        # The default needs nothing of the user, so it speaks only in the node's log.
        self._note = note if "preload" in settings.asked else self._write_to_log
        self._is_automatic = AUTO in settings.preload
        self._loop = asyncio.get_running_loop()
        self._servers: dict[Binding, Preloader] = {}
        self._bindings = self._bindings_of_servers(config.identity.rank)
        self._unstarted = set(self._bindings)
        self._python = parse_wrapped_python(settings.command)
        self.warm = in_background(self._start())

    def fork(  # noqa: PLR0913, PLR0917
        self,
        slot: int,
        argv: Sequence[str],
        env: Mapping[str, str],
        out: int,
        binding: Binding,
        shield: Collection[int],
    ) -> int | None:
        """Return the pid of a forked task, or None if it must start as a new process. Blocks."""
        key = self._bindings.get(slot)
        if not (key and (server := self._servers.get(key))):
            return None
        pid = server.fork(argv, env, out, binding, shield)
        self._loop.call_soon_threadsafe(self._after_fork, slot, server)
        return pid

    def close(self) -> None:
        for server in self._servers.values():
            server.close()
        self._servers.clear()

    async def _start(self) -> None:
        if problem := self._why_not():
            self._note(f"{PRELOAD_IS_OFF}: {problem}")
            return
        if limit := self._inventory.report.memory:
            in_background(self._watch_memory(limit))
        await asyncio.gather(*map(self._start_server, dict.fromkeys(self._bindings.values())))

    def _why_not(self) -> str | None:
        python, settings = self._python, self._settings
        if python is None or (python.kind == "script" and not python.target.endswith(".py")):
            return "the command is not `python FILE.py`, `python -m` or `python -c`"
        if "preload" not in settings.asked and self._is_automatic:
            if (self._inventory.report.memory or math.inf) < _MIN_MEMORY_BYTES:
                return "the job has little memory"
            if names := [
                n for n in self._own_variables if n.startswith((*READ_AT_START, *_READ_UNSEEN))
            ]:
                return f"each task has its own {names[0]}"
        return None

    @property
    def _own_variables(self) -> list[str]:
        return [name for name, text in self._settings.env if names_in([text])]

    async def _start_server(self, binding: Binding) -> None:
        if not (python := self._python):
            return
        settings, output = self._settings, Output(self._log, "", self._warn)
        server = Preloader(self._children, python, self._plan(python), output, self._note)
        self._servers[binding] = server
        hang_timeout = max(settings.hang_timeout or math.inf, MIN_PATIENCE_SECONDS)
        seconds = min(settings.ready_timeout, hang_timeout)
        cpus = binding.cpus if self._is_automatic else ()
        await server.start(self._environment(binding), cpus, self._scratch, seconds)

    def _plan(self, python: PythonCommand) -> ServerPlan:
        settings, gpus = self._settings, self._inventory.report.gpus
        one_card = self._inventory.visible.pinned({CUDA: gpus[0]}) if gpus else {}
        return ServerPlan(
            python.kind,
            python.target,
            list(settings.preload),
            list(settings.callers_script or (python.kind, python.target)),
            "|".join([_VARYING, *map(re.escape, self._own_variables)]),
            one_card,
            list(PROJECT_FILES if python.wrapper else ()),
            [],
        )

    def _bindings_of_servers(self, node_rank: int) -> dict[int, Binding]:
        """Return, for each slot that runs the trainer, the binding that its server imports under."""
        inventory = self._inventory
        pairs = enumerate(zip(inventory.slots, inventory.bindings, strict=True))
        slots = [
            (slot.role.is_passive, n, own) for n, (slot, own) in pairs if not slot.role.command
        ]
        needs_same_cpus = any(name in inventory.environment for name in _OPENMP_BINDING)
        chosen: dict[int, Binding] = {}
        # Nodes may share a host, so each begins with another slot's CPUs.
        slots.sort(key=lambda entry: (entry[0], (entry[1] - node_rank) % len(inventory.slots)))
        for is_passive, number, own in slots:
            fitting = (
                other
                for other in chosen.values()
                if not self._is_automatic
                or (
                    other.threads == own.threads
                    and (is_passive or len(other.cpus) == len(own.cpus))
                    and (other.cpus == own.cpus or not needs_same_cpus)
                )
            )
            chosen[number] = next(fitting, own)
        return chosen

    def _after_fork(self, slot: int, server: Preloader) -> None:
        self._unstarted.discard(slot)
        if not (self._unstarted or self._may_start_again()):
            self.close()
        elif server.is_stale and self._servers.get(self._bindings[slot]) is server:
            del self._servers[self._bindings[slot]]
            in_background(self._start_server(self._bindings[slot]))

    def _may_start_again(self) -> bool:
        """Tell whether a slot may get a second task. `psboot restart` imports anew in any case."""
        settings = self._settings
        restarts = (
            settings.max_restarts or settings.max_worker_restarts or settings.restarts_by_cause
        )
        may_resume = settings.survives_node_loss or settings.checkpoint
        return bool(restarts or may_resume or framework_of(settings).driver.is_queued)

    async def _watch_memory(self, limit: int) -> None:
        await asyncio.sleep(0)
        while self._servers:
            if (room := _MEMORY_SHARE * limit - await in_thread(_resident_bytes)) < 0:
                for server in self._servers.values():
                    server.give_up("the tasks need the memory")
                self._servers.clear()
            await asyncio.sleep(min(max(room / _FASTEST_GROWTH, 0.1), 30))

    def _write_to_log(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(1, os.fsencode(f"{time.strftime('%F %T')} {text}\n"))


def _resident_bytes() -> int:
    """Return the memory of the agent's descendants. Slurm, too, may count shared pages in each."""
    pages = (procfs.read(process.pid, "statm").split()[1:2] for process in procfs.descendants())
    return os.sysconf("SC_PAGE_SIZE") * sum(int(count[0]) for count in pages if count)
