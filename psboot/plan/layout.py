"""Decides which tasks run on which node, GPU and port."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.frameworks import framework_of
from psboot.plan.roles import SERVICE, TRIAL, Gpus, Place, PortRange, Role
from psboot.plan.service_gpus import take_service_gpus
from psboot.plan.tasks import Cluster, NodeReport, Task
from psboot.spec.settings import Settings


class Slot(Struct, frozen=True):
    """A place for one process on a node."""

    role: Role
    gpus: tuple[str, ...] = ()
    # The slot is seldom busy or only kept in reserve, so it takes no share of the CPUs.
    is_extra: bool = False


class NodeAssignment(Struct, frozen=True):
    """The nodes that hold the workers, and those that hold only servers, by rank in the job."""

    workers: Sequence[int]
    servers: Sequence[int] = ()

    @classmethod
    def at_first(cls, settings: Settings) -> "NodeAssignment":
        return cls(range(settings.num_nodes), range(settings.worker_nodes, settings.all_nodes))


class PortRequest(Struct, frozen=True):
    """The port that a slot asks for. If `flag` is set, that flag demands exactly this port."""

    port: int
    flag: str | None


def node_slots(settings: Settings, node_rank: int, gpus: Sequence[str]) -> list[Slot]:
    """Return a node's slots. The agent and the coordinator both call this, so they agree."""
    shares = _gpu_shares(settings, tuple(gpus)) if node_rank < settings.worker_nodes else []
    slots = []
    for role in framework_of(settings).roles:
        if role.place in (Place.RANKED, Place.QUEUED):
            slots += [Slot(role, share) for share in shares * role.count]
            continue
        used, most = _counts_on_node(settings, role, node_rank, len(shares))
        slots += [Slot(role, is_extra=role.lasts or at >= used) for at in range(max(used, most))]
    return slots


def _counts_on_node(settings: Settings, role: Role, node_rank: int, shares: int) -> tuple[int, int]:
    """Return how many tasks of a role without GPUs a node surely holds, and how many it may."""
    if role.place is Place.FIRST_NODE:
        return int(node_rank == 0), 0
    if role.place is Place.BESIDE_FIRST_WORKER:
        return 0, int(node_rank < settings.worker_nodes)
    if role.place is Place.BESIDE_EACH_SLOT:
        return 0, shares * settings.jobs_per_gpu * role.count
    servers = settings.ps_nodes or settings.num_nodes
    turn = node_rank - settings.worker_nodes if settings.ps_nodes else node_rank
    used = len(range(turn, role.count, servers)) if 0 <= turn < servers else 0
    # A node may hold more of them once other nodes are lost.
    may_grow = settings.survives_node_loss and not (
        settings.ps_nodes and node_rank < settings.num_nodes
    )
    return used, -(-role.count // (settings.ps_nodes or settings.fewest_nodes)) if may_grow else 0


def workers_by_node(tasks: Sequence[Task]) -> dict[str, tuple[Gpus, ...]]:
    """Return the GPUs of each worker on each node, by local rank."""
    workers: dict[str, tuple[Gpus, ...]] = dict.fromkeys((task.node for task in tasks), ())
    for task in tasks:
        workers[task.node] += (task.gpus,) if task.rank >= 0 else ()
    return workers


def _gpu_shares(settings: Settings, gpus: Gpus, where: str = "") -> list[Gpus]:
    """Divide a node's GPUs among its workers."""
    if not gpus:
        return [()] * (settings.workers_per_node or 1)
    per_worker = settings.gpus_per_worker or len(gpus)
    groups = [
        gpus[start : start + per_worker]
        for start in range(0, len(gpus) - per_worker + 1, per_worker)
    ]
    if not groups:
        raise Refused(
            f"--gpus_per_worker is {per_worker}, but a node has {counted(len(gpus), 'GPU')}. "
            "Lower it, or ask for more with --gres."
        )
    workers = settings.workers_per_node or len(groups)
    if workers > len(groups) and not framework_of(settings).can_share_gpus:
        raise Refused(
            f"--workers_per_node {workers} would share {counted(len(gpus), 'GPU')}{where}, and "
            f"{settings.framework} needs a GPU for each worker. Use at most {len(groups)}."
        )
    return [groups[worker % len(groups)] for worker in range(workers)]


def port_requests(settings: Settings, node_rank: int, slots: Sequence[Slot]) -> list[PortRequest]:
    """Return each slot's port. Local nodes share a host, so each starts after the previous node."""
    taken: Counter[PortRange] = Counter()
    for rank, gpus in enumerate(settings.local_gpus[:node_rank]):
        taken.update(slot.role.ports for slot in node_slots(settings, rank, gpus))
    requests = []
    for slot in slots:
        ports = slot.role.ports
        exact = getattr(settings, ports.option, None)
        flag = f"--{ports.option}" if exact else None
        requests.append(PortRequest((exact or ports.first) + taken[ports], flag))
        taken[ports] += 1
    return requests


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def place_tasks(
    settings: Settings, reports: Mapping[int, NodeReport], assignment: NodeAssignment | None = None
) -> list[Task]:
    """Return the tasks of all roles, given each node's report by its rank. Raises Refused."""
    layout, tasks = _Layout(settings, reports, assignment or NodeAssignment.at_first(settings)), []
    for role in framework_of(settings).roles:
        for index, (rank, on_node, position, gpus) in enumerate(
            layout.places(role), role.index or 0
        ):
            report = reports[rank]
            tasks.append(
                Task(
                    role.name,
                    index,
                    report.name,
                    layout.node_ranks.get(rank, 0),
                    position,
                    address(report.host, report.ports[position]),
                    gpus,
                    rank=index if role.is_ranked else -1,
                    local_rank=on_node if role.is_ranked else -1,
                    kind=role.kind,
                )
            )
    return sorted(tasks, key=lambda task: (task.role, task.index))


class _Layout:
    """Chooses among the slots of the nodes, which are known by their rank in the job."""

    def __init__(
        self, settings: Settings, reports: Mapping[int, NodeReport], assignment: NodeAssignment
    ) -> None:
        self._settings, self._assignment = settings, assignment
        self._slots = {
            rank: node_slots(settings, rank, reports[rank].gpus)
            for rank in (0, *assignment.workers, *assignment.servers)
        }
        self._services, left = take_service_gpus(
            settings, {rank: reports[rank].gpus for rank in assignment.workers}
        )
        # The GPUs of each worker, on the nodes where services have taken some.
        self._shares = {
            rank: _gpu_shares(settings, gpus, " beside a service")
            if len(gpus) >= (settings.gpus_per_worker or 1)
            else []
            for rank, gpus in left.items()
        }
        # A node that has no room left for a worker must not leave a gap in the workers' node ranks.
        self._workers = sorted(assignment.workers, key=lambda rank: self._shares.get(rank) == [])
        self.node_ranks = {
            rank: node_rank for node_rank, rank in enumerate((*self._workers, *assignment.servers))
        }

    def places(self, role: Role) -> Iterator[tuple[int, int, int, Gpus]]:
        """Yield each task's node, its index among the role's tasks there, its slot and its GPUs."""
        if role.place is Place.SPREAD:
            servers = self._assignment.servers or self._assignment.workers
            for index in range(role.count):
                on_node, turn = divmod(index, len(servers))
                yield servers[turn], on_node, self._positions(role, servers[turn])[on_node], ()
        elif role.place in (Place.FIRST_NODE, Place.BESIDE_FIRST_WORKER):
            rank = 0 if role.place is Place.FIRST_NODE else self._workers[0]
            with_gpus = self._services if role.name == SERVICE.name else {}
            rank, gpus = with_gpus.get(role.index or 0, (rank, ()))
            yield rank, 0, self._positions(role, rank)[0], gpus
        else:
            for rank in self._workers:
                positions = self._positions(role, rank)
                shares = [self._slots[rank][position].gpus for position in positions]
                if (left := self._shares.get(rank)) is not None:
                    if role.place is Place.BESIDE_EACH_SLOT:
                        left = [()] * (len(left) * self._settings.jobs_per_gpu)
                    shares = left * role.count
                for on_node, gpus in enumerate(shares):
                    yield rank, on_node, positions[on_node], gpus

    def _positions(self, role: Role, rank: int) -> list[int]:
        return [position for position, slot in enumerate(self._slots[rank]) if slot.role == role]


def cluster_of(tasks: Sequence[Task]) -> Cluster:
    hosts: dict[str, list[str]] = {}
    for task in tasks:
        if not task.own_role.is_observer:
            hosts.setdefault(task.role, []).append(task.address)
    workers = [task for task in tasks if task.rank >= 0]
    hosts.pop(TRIAL.name, None)  # A trial of one process has no peers.
    return Cluster(
        {role: tuple(addresses) for role, addresses in hosts.items()},
        dict(Counter(task.node for task in workers)),
        sum(len(task.gpus) or 1 for task in workers),
    )


def expected_reports(settings: Settings, gpus: Sequence[Sequence[str]]) -> dict[int, NodeReport]:
    """Return what nodes with these GPUs would report, for checks and for `--dry_run`."""
    reports = {}
    for rank, node_gpus in enumerate(gpus):
        requests = port_requests(settings, rank, node_slots(settings, rank, node_gpus))
        ports = [request.port if request.flag else 0 for request in requests]
        _check_exact_ports([port for port in ports if port])
        for position, request in enumerate(requests):
            port = request.port
            while not request.flag and port in ports:
                port += 1
            ports[position] = port
        name = local_node_name(rank) if settings.on_one_host else f"node{rank}"
        host = "127.0.0.1" if settings.on_one_host else name + settings.host_suffix
        reports[rank] = NodeReport(name, host, tuple(node_gpus), tuple(ports))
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
    """Return each node's expected GPUs. If `count` is unknown, assume enough for all workers."""
    if count is None:
        count = (settings.gpus_per_worker or 1) * (settings.workers_per_node or 1)
        count += sum(settings.gpus_of_services)
    return [[str(gpu) for gpu in range(count)]] * settings.worker_nodes + [[]] * settings.ps_nodes
