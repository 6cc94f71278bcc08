"""Inspects and prepares a node before its agent joins the run.

It checks the GPUs, reserves ports, plans slots and CPU bindings, and builds the tasks' environment.
It refuses a node that cannot run the tasks.
"""

import glob
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from msgspec import Struct

from psboot.agent.agent_config import AgentConfig
from psboot.agent.module_arguments import PACKAGE_ROOT
from psboot.backends.identity import check_host
from psboot.base import procfs
from psboot.base.errors import Refused
from psboot.base.hidden_variables import with_hidden
from psboot.hardware import visibility
from psboot.hardware.gpus import Card, read_cpu_list
from psboot.hardware.health import Health
from psboot.hardware.memory import JobMemory
from psboot.hardware.port_guard import SHARES_PORT, own_addresses
from psboot.hardware.reserved_ports import Ports
from psboot.plan.binding import Binding, Topology, plan_bindings
from psboot.plan.container import RUNTIMES
from psboot.plan.frameworks import closes_ports
from psboot.plan.layout import Slot, node_slots, port_requests
from psboot.plan.placeholders import names_in
from psboot.plan.tasks import NodeReport
from psboot.protocol import node_facts
from psboot.protocol.events import Note


class Inventory(Struct):
    """The node's GPUs, slots and ports, and the environment that its tasks inherit."""

    report: NodeReport
    visible: visibility.Visible
    cards: list[Card]
    health: Health
    slots: list[Slot]
    bindings: list[Binding]
    ports: Ports
    environment: dict[str, str]
    notes: list[Note]
    # The command that starts a container on this node, if the run uses --container.
    runtime: tuple[str, ...]
    memory: JobMemory


def take_inventory(config: AgentConfig, host: str, environment: dict[str, str]) -> Inventory:
    """Inspect the node and reserve its ports. Blocks on the GPU driver and DNS. Raises Refused."""
    settings, identity, environ = config.settings, config.identity, config.environ
    check_host(settings, host)
    if settings.on_one_host:
        visible, sharers = visibility.of_local_node(environ), settings.all_nodes
    else:
        owns_unlisted = config.facts.owns_unlisted_gpus and settings.use_gpus
        visible, sharers = visibility.granted(environ, owns_unlisted=owns_unlisted), 1
    if not settings.use_gpus or identity.rank >= settings.worker_nodes:
        visible = visible._replace(entries=(), missing=0)
    gpus = visible.entries
    slots = node_slots(settings, identity.rank, () if _lacks_gpus(config, visible) else gpus)
    extra_ports = sum(slot.role.extra_ports for slot in slots)
    ports = Ports(port_requests(settings, identity.rank, slots), extra_ports)
    cards = [Card(entry, is_nvidia=not visible.other_variables) for entry in gpus]
    bindings = plan_bindings(read_topology(cards if settings.bind else ()), slots, sharers)
    # Which GPUs the services get is decided later, by the coordinator.
    used = gpus if any(settings.gpus_of_services) else {g for slot in slots for g in slot.gpus}
    health = Health(identity.name, [card for card in cards if card.entry in used])
    faults, notes = health.read()
    # The preloaded modules, too, must see the variables that are the same for all tasks.
    environment |= {name: text for name, text in settings.env if not names_in([text])}
    if closes_ports(settings):
        environment[SHARES_PORT] = "true"
    if settings.jemalloc:
        if library := find_jemalloc(environment):
            environment["LD_PRELOAD"] = _join_paths(environment.get("LD_PRELOAD"), library)
        else:
            notes.append(Note(f"jemalloc was not found on {identity.name}; going on without it"))
    granted, memory = environ.get("SLURM_CPUS_ON_NODE", ""), JobMemory()
    cpus = min(len(os.sched_getaffinity(0)), int(granted) if granted.isdecimal() else 2**20)
    asked = (
        "" if settings.on_one_host or identity.rank >= settings.worker_nodes else settings.mem or ""
    )
    report = NodeReport(
        identity.name,
        host,
        gpus,
        ports.numbers,
        visible.missing,
        faults,
        cpus,
        memory.limit(with_hidden(environ), asked),
        own_addresses() if closes_ports(settings) and not settings.on_one_host else (),
    )
    runtime = _container_runtime(environment) if settings.container else ()
    return Inventory(
        report, visible, cards, health, slots, bindings, ports, environment, notes, runtime, memory
    )


def _container_runtime(environment: Mapping[str, str]) -> tuple[str, ...]:
    programs = (shutil.which(name, path=environment.get("PATH")) for name in RUNTIMES)
    if not (program := next(filter(None, programs), None)):
        raise Refused(
            "--container needs apptainer or singularity, and neither is on PATH there. "
            "Load it with --setup."
        )
    # Even root may lack the capabilities that the runtime needs without a user namespace.
    return (program, "exec", *(["--userns"] if os.geteuid() == 0 else []))


def _lacks_gpus(config: AgentConfig, visible: visibility.Visible) -> bool:
    """Tell whether GPUs are missing. The coordinator then fails the node with a clearer error."""
    name = config.identity.name
    asked = node_facts.per_node(config.facts.gpus_asked, [name])[name]
    return bool(visible.missing) or len(visible.entries) < asked


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the agent's environment without the variables that tasks must not inherit."""
    # With SHARES_PORT, two jobs could share an unreserved port without noticing.
    dropped = (
        node_facts.LOCAL_RANK_VARIABLE,
        node_facts.LAUNCH_VARIABLE,
        procfs.MARKER,
        node_facts.VARIABLE,
        SHARES_PORT,
    )
    environment = {
        name: value for name, value in with_hidden(environ).items() if name not in dropped
    }
    if os.getcwd() == PACKAGE_ROOT:
        # When psboot runs from a checkout, scripts in subfolders must find psboot.client too.
        environment["PYTHONPATH"] = _join_paths(environ.get("PYTHONPATH"), PACKAGE_ROOT)
    return environment


def _join_paths(*entries: str | None) -> str:
    return ":".join(filter(None, entries))


def read_topology(cards: Sequence[Card]) -> Topology:
    pattern = "/sys/devices/system/node/node[0-9]*"
    memory_nodes = {
        int(path.rpartition("node")[2]): read_cpu_list(f"{path}/cpulist")
        for path in glob.glob(pattern)
    }
    gpu_cpus = {card.entry: card.cpus() for card in cards}
    return Topology(frozenset(os.sched_getaffinity(0)), memory_nodes, gpu_cpus)


def find_jemalloc(environ: Mapping[str, str]) -> str | None:
    folders = [*environ.get("LD_LIBRARY_PATH", "").split(":"), os.path.join(sys.prefix, "lib")]
    if "CONDA_PREFIX" in environ:
        folders.append(os.path.join(environ["CONDA_PREFIX"], "lib"))
    for folder in filter(None, folders):
        for path in glob.glob(os.path.join(glob.escape(folder), "libjemalloc.so*")):
            return os.path.abspath(path)
    try:
        cache = subprocess.run(
            ["/sbin/ldconfig", "-p"], capture_output=True, text=True, check=False
        )
    except OSError:
        return None
    entries = (line.rpartition("=> ")[2] for line in cache.stdout.splitlines())
    return next((path for path in entries if "/libjemalloc.so" in path), None)
