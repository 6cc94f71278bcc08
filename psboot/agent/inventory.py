"""What an agent works out about its node before it joins."""

import os
from collections.abc import Mapping

from msgspec import Struct

from psboot.agent.briefing import Briefing
from psboot.agent.hardware import visibility
from psboot.agent.hardware.gpus import Card
from psboot.agent.hardware.ports import Ports
from psboot.agent.hardware.topology import find_jemalloc, read_topology
from psboot.agent.identity import LOCAL_RANK_VARIABLE, check_host
from psboot.agent.module_arguments import PACKAGE_ROOT
from psboot.base import procfs
from psboot.plan.binding import Binding, plan_bindings
from psboot.plan.layout import Slot, node_slots, port_wishes
from psboot.plan.tasks import NodeReport
from psboot.protocol import node_facts
from psboot.slurm.environment import with_hidden


class Inventory(Struct):
    """The node's GPUs, slots and ports, and the environment that its tasks inherit."""

    report: NodeReport
    visible: visibility.Visible
    cards: list[Card]
    slots: list[Slot]
    bindings: list[Binding]
    ports: Ports
    environment: dict[str, str]
    notes: list[str]


def take_inventory(briefing: Briefing, host: str) -> Inventory:
    """Blocks on the driver and on name service. Raises Refused."""
    settings, identity, environ = briefing.settings, briefing.identity, briefing.environ
    check_host(settings, host)
    if settings.is_local:
        visible, sharers = visibility.of_local_node(environ), settings.num_nodes
    else:
        owns_unlisted = briefing.facts.owns_unlisted_gpus and settings.use_gpus
        visible, sharers = visibility.granted(environ, owns_unlisted=owns_unlisted), 1
    if not settings.use_gpus:
        visible = visible._replace(entries=(), missing=0)
    gpus = visible.entries
    slots = node_slots(settings, identity.rank, () if _is_short(briefing, visible) else gpus)
    ports = Ports(port_wishes(settings, identity.rank, slots))
    cards = [Card(entry, is_nvidia=not visible.other_variables) for entry in gpus]
    bindings = plan_bindings(read_topology(cards if settings.bind else ()), slots, sharers)
    environment, notes = _inherited(environ), []
    if settings.jemalloc:
        if library := find_jemalloc(environ):
            environment["LD_PRELOAD"] = _joined(environ.get("LD_PRELOAD"), library)
        else:
            notes.append(f"jemalloc was not found on {identity.name}; going on without it")
    report = NodeReport(identity.name, host, gpus, ports.numbers, visible.missing)
    return Inventory(report, visible, cards, slots, bindings, ports, environment, notes)


def _is_short(briefing: Briefing, visible: visibility.Visible) -> bool:
    """Tell whether the coordinator will fail this node, and with a better reason than ours."""
    name = briefing.identity.name
    asked = node_facts.per_node(briefing.facts.gpus_asked, [name])[name]
    return bool(visible.missing) or len(visible.entries) < asked


def _inherited(environ: Mapping[str, str]) -> dict[str, str]:
    # With TF_GRPC_REUSE_PORT, two jobs could share a port without noticing.
    dropped = (LOCAL_RANK_VARIABLE, procfs.MARKER, node_facts.VARIABLE, "TF_GRPC_REUSE_PORT")
    environment = {
        name: value for name, value in with_hidden(environ).items() if name not in dropped
    }
    if os.getcwd() == PACKAGE_ROOT:
        # Run from a checkout: scripts in its subfolders should find psboot.client too.
        environment["PYTHONPATH"] = _joined(environ.get("PYTHONPATH"), PACKAGE_ROOT)
    return environment


def _joined(*entries: str | None) -> str:
    return ":".join(filter(None, entries))
