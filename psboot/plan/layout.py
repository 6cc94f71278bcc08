"""Which tasks run on which node, GPU and port."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.frameworks import framework_of
from psboot.plan.roles import PortRange, Role
from psboot.plan.tasks import Cluster, NodeReport, Task
from psboot.spec.settings import Settings


class Slot(Struct, frozen=True):
    """A place for one process on a node."""

    role: Role
    gpus: tuple[str, ...] = ()


class PortWish(Struct, frozen=True):
    """The port that a slot wants; `flag` names the flag that made it exact."""

    port: int
    flag: str | None


def node_slots(settings: Settings, node_rank: int, gpus: Sequence[str]) -> list[Slot]:
    """Return a node's slots. Agent and coordinator both call this, and so agree."""
    shares = _gpu_shares(settings, tuple(gpus))
    roles = framework_of(settings).roles
    return [Slot(role, own) for role in roles for own in role.place(settings, node_rank, shares)]


def ranked_gpus(slots: Sequence[Slot]) -> tuple[tuple[str, ...], ...]:
    """Return the GPUs of each worker on a node, by local rank."""
    return tuple(slot.gpus for slot in slots if slot.role.is_ranked)


def _gpu_shares(settings: Settings, gpus: tuple[str, ...]) -> list[tuple[str, ...]]:
    if not gpus:
        return [()] * (settings.workers_per_node or 1)
    each = settings.gpus_per_worker or len(gpus)
    groups = [gpus[start : start + each] for start in range(0, len(gpus) - each + 1, each)]
    if not groups:
        raise Refused(
            f"--gpus_per_worker is {each}, but a node has {counted(len(gpus), 'GPU')}. "
            "Lower it, or ask for more with --gres."
        )
    workers = settings.workers_per_node or len(groups)
    if workers > len(groups) and not framework_of(settings).can_share_gpus:
        raise Refused(
            f"--workers_per_node {workers} would share {counted(len(gpus), 'GPU')}, and "
            f"{settings.framework} needs a GPU for each worker. Use at most {len(groups)}."
        )
    return [groups[worker % len(groups)] for worker in range(workers)]


def port_wishes(settings: Settings, node_rank: int, slots: Sequence[Slot]) -> list[PortWish]:
    """Return each slot's port. Nodes of the local backend share a host, so they count on."""
    taken: Counter[PortRange] = Counter()
    for rank, gpus in enumerate(settings.local_gpus[:node_rank]):
        taken.update(slot.role.ports for slot in node_slots(settings, rank, gpus))
    wishes = []
    for slot in slots:
        ports = slot.role.ports
        exact = getattr(settings, ports.option)
        flag = f"--{ports.option}" if exact else None
        wishes.append(PortWish((exact or ports.first) + taken[ports], flag))
        taken[ports] += 1
    return wishes


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def place_tasks(settings: Settings, reports: Sequence[NodeReport]) -> list[Task]:
    """Return a task for every slot of every node, given the reports in Slurm's host order."""
    tasks = []
    in_run: Counter[Role] = Counter()
    for node_rank, report in enumerate(reports):
        on_node: Counter[Role] = Counter()
        for position, slot in enumerate(node_slots(settings, node_rank, report.gpus)):
            index = in_run[slot.role]
            if slot.role.is_round_robin:
                index = node_rank + on_node[slot.role] * settings.num_nodes
            tasks.append(
                Task(
                    slot.role.name,
                    index,
                    report.name,
                    node_rank,
                    position,
                    address(report.host, report.ports[position]),
                    slot.gpus,
                    rank=index if slot.role.is_ranked else -1,
                    local_rank=on_node[slot.role] if slot.role.is_ranked else -1,
                )
            )
            in_run[slot.role] += 1
            on_node[slot.role] += 1
    return sorted(tasks, key=lambda task: (task.role, task.index))


def cluster_of(settings: Settings, tasks: Sequence[Task]) -> Cluster:
    hosts: dict[str, list[str]] = {}
    for task in tasks:
        hosts.setdefault(task.role, []).append(task.address)
    return Cluster({role: tuple(found) for role, found in hosts.items()}, settings.num_nodes)


def expected_reports(settings: Settings, gpus: Sequence[Sequence[str]]) -> list[NodeReport]:
    """Return what nodes with these GPUs would report, for checks and for `--dry_run`."""
    reports = []
    for rank, node_gpus in enumerate(gpus):
        wishes = port_wishes(settings, rank, node_slots(settings, rank, node_gpus))
        ports = [wish.port if wish.flag else 0 for wish in wishes]
        _check_exact_ports([port for port in ports if port])
        for position, wish in enumerate(wishes):
            port = wish.port
            while not wish.flag and port in ports:
                port += 1
            ports[position] = port
        name = local_node_name(rank) if settings.is_local else f"node{rank}"
        host = "127.0.0.1" if settings.is_local else name + settings.host_suffix
        reports.append(NodeReport(name, host, tuple(node_gpus), tuple(ports)))
    return reports


def local_node_name(rank: int) -> str:
    return f"local{rank}"


def _check_exact_ports(ports: list[int]) -> None:
    if ports and max(ports) > 65535:
        raise Refused(
            f"the tasks would need port {max(ports)}, above 65535. "
            "Lower --worker_port_min or --ps_port."
        )
    for port, uses in Counter(ports).items():
        if uses > 1:
            raise Refused(
                f"--ps_port and --worker_port_min both need port {port}. Move them further apart."
            )


def expected_gpus(settings: Settings, count: int | None) -> list[list[str]]:
    """Return each node's GPUs. Where only the nodes will know, assume enough for each worker."""
    if count is None:
        count = (settings.gpus_per_worker or 1) * (settings.workers_per_node or 1)
    return [[str(gpu) for gpu in range(count)]] * settings.num_nodes
