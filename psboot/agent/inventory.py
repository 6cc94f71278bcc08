"""What an agent works out about its node before it joins."""

import os
from collections.abc import Mapping

from msgspec import Struct

from psboot.agent.hardware.gpus import Card, entries_of
from psboot.agent.hardware.ports import Ports
from psboot.agent.hardware.topology import find_jemalloc, read_topology
from psboot.agent.identity import LOCAL_RANK_VARIABLE, Identity, check_host
from psboot.agent.module_arguments import PACKAGE_ROOT
from psboot.base import procfs
from psboot.plan.binding import Binding, plan_bindings
from psboot.plan.layout import Slot, node_slots, port_wishes
from psboot.plan.tasks import NodeReport
from psboot.spec.settings import Settings


class Inventory(Struct):
    """The node's GPUs, slots and ports, and the environment that its tasks inherit."""

    report: NodeReport
    cards: list[Card]
    slots: list[Slot]
    bindings: list[Binding]
    ports: Ports
    environment: dict[str, str]
    notes: list[str]


def take_inventory(
    settings: Settings, identity: Identity, host: str, environ: Mapping[str, str]
) -> Inventory:
    """Blocks on the driver and on name service. Raises Refused."""
    check_host(settings, host)
    if settings.is_local:
        gpus, sharers = settings.local_gpus[identity.rank], settings.num_nodes
    else:
        visible = environ.get("CUDA_VISIBLE_DEVICES", "") if settings.use_gpus else ""
        gpus, sharers = entries_of(visible), 1
    slots = node_slots(settings, identity.rank, gpus)
    ports = Ports(port_wishes(settings, identity.rank, slots))
    cards = [Card(entry) for entry in gpus]
    bindings = plan_bindings(read_topology(cards if settings.bind else ()), slots, sharers)
    environment, notes = _inherited(environ), []
    if settings.jemalloc:
        if library := find_jemalloc(environ):
            environment["LD_PRELOAD"] = _joined(environ.get("LD_PRELOAD"), library)
        else:
            notes.append(f"jemalloc was not found on {identity.name}; going on without it")
    report = NodeReport(identity.name, host, gpus, ports.numbers)
    return Inventory(report, cards, slots, bindings, ports, environment, notes)


def _inherited(environ: Mapping[str, str]) -> dict[str, str]:
    # With TF_GRPC_REUSE_PORT, two jobs could share a port without noticing.
    dropped = (LOCAL_RANK_VARIABLE, procfs.MARKER, "TF_GRPC_REUSE_PORT")
    environment = {name: value for name, value in environ.items() if name not in dropped}
    if os.getcwd() == PACKAGE_ROOT:
        # Run from a checkout: scripts in its subfolders should find psboot.client too.
        environment["PYTHONPATH"] = _joined(environ.get("PYTHONPATH"), PACKAGE_ROOT)
    return environment


def _joined(*entries: str | None) -> str:
    return ":".join(filter(None, entries))
