"""Which tasks run on which node, GPU and port."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from psboot.base.errors import UsageError
from psboot.base.text import counted
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import Cluster, NodeReport, Task
from psboot.spec.settings import Settings

FIRST_PS_PORT = 2220
FIRST_WORKER_PORT = 2221


@dataclass(frozen=True)
class Slot:
    """A place for one process on a node."""

    role: str
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class PortWish:
    """The port that a slot wants; `flag` names the flag that made it exact."""

    port: int
    flag: str | None


def node_slots(settings: Settings, node_rank: int, gpus: Sequence[str]) -> list[Slot]:
    """Return a node's slots. Agent and coordinator both call this, and so agree."""
    framework = framework_of(settings)
    shares = _gpu_shares(settings, tuple(gpus))
    if settings.sweep:
        return [Slot("trial", share) for share in shares * settings.jobs_per_gpu]
    slots = [Slot("ps") for _ in range(node_rank, settings.num_ps, settings.num_nodes)]
    slots += [Slot("worker", share) for share in shares]
    if framework.driver == "chief" and node_rank == 0:
        slots.append(Slot("chief"))
    return slots


def _gpu_shares(settings: Settings, gpus: tuple[str, ...]) -> list[tuple[str, ...]]:
    if not gpus:
        return [()] * (settings.workers_per_node or 1)
    each = settings.gpus_per_worker or len(gpus)
    groups = [gpus[start : start + each] for start in range(0, len(gpus) - each + 1, each)]
    if not groups:
        raise UsageError(
            f"--gpus_per_worker is {each}, but a node has {counted(len(gpus), 'GPU')}. "
            "Lower it, or ask for more with --gres."
        )
    workers = settings.workers_per_node or len(groups)
    if workers > len(groups) and not framework_of(settings).can_share_gpus:
        raise UsageError(
            f"--workers_per_node {workers} would share {counted(len(gpus), 'GPU')}, and "
            f"{settings.framework} needs a GPU for each worker. Use at most {len(groups)}."
        )
    return [groups[worker % len(groups)] for worker in range(workers)]


def port_wishes(settings: Settings, node_rank: int, slots: Sequence[Slot]) -> list[PortWish]:
    """Return each slot's port. Nodes of the local backend share a host, so they count on."""
    taken: Counter[bool] = Counter()
    for rank, gpus in enumerate(settings.local_gpus[:node_rank]):
        taken.update(slot.role == "ps" for slot in node_slots(settings, rank, gpus))
    wishes = []
    for slot in slots:
        is_ps = slot.role == "ps"
        exact, first, flag = (
            (settings.ps_port, FIRST_PS_PORT, "--ps_port")
            if is_ps
            else (settings.worker_port_min, FIRST_WORKER_PORT, "--worker_port_min")
        )
        wishes.append(PortWish((exact or first) + taken[is_ps], flag if exact else None))
        taken[is_ps] += 1
    return wishes


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def place_tasks(settings: Settings, reports: Sequence[NodeReport]) -> list[Task]:
    """Return a task for every slot of every node, given the reports in Slurm's host order."""
    tasks = []
    in_run: Counter[str] = Counter()
    for node_rank, report in enumerate(reports):
        on_node: Counter[str] = Counter()
        for position, slot in enumerate(node_slots(settings, node_rank, report.gpus)):
            index = in_run[slot.role]
            if slot.role == "ps":
                index = node_rank + on_node["ps"] * settings.num_nodes
            is_worker = slot.role == "worker"
            tasks.append(
                Task(
                    slot.role,
                    index,
                    report.name,
                    node_rank,
                    position,
                    address(report.host, report.ports[position]),
                    slot.gpus,
                    rank=index if is_worker else -1,
                    local_rank=on_node["worker"] if is_worker else -1,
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
        name = local_node_name(rank) if settings.backend == "local" else f"node{rank}"
        host = "127.0.0.1" if settings.backend == "local" else name + settings.host_suffix
        reports.append(NodeReport(name, host, tuple(node_gpus), tuple(ports)))
    return reports


def local_node_name(rank: int) -> str:
    return f"local{rank}"


def _check_exact_ports(ports: list[int]) -> None:
    if ports and max(ports) > 65535:
        raise UsageError(
            f"the tasks would need port {max(ports)}, above 65535. "
            "Lower --worker_port_min or --ps_port."
        )
    for port, uses in Counter(ports).items():
        if uses > 1:
            raise UsageError(
                f"--ps_port and --worker_port_min both need port {port}. Move them further apart."
            )
