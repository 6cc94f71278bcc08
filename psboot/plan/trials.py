"""Lists a sweep's trials, and groups worker slots into the slots that trials run in."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.frameworks import FRAMEWORKS, framework_of
from psboot.plan.roles import TRIAL
from psboot.plan.tasks import Task
from psboot.spec.settings import Settings
from psboot.spec.trial_file import TrialTable


class Trial(Struct, frozen=True):
    """One point of the grid. `key` is a hash of its command and parameters."""

    number: int
    key: str
    parameters: dict[str, str]


def trials_of(settings: Settings, known: Mapping[str, int]) -> Iterator[Trial]:
    """Yield the grid. Trials that ran before keep their number, and so their folder."""
    if not settings.trial_count:
        return
    import hashlib  # It loads OpenSSL, which only a sweep's first node needs.

    new_numbers = itertools.count(max(known.values(), default=-1) + 1)
    table = settings.sweep_file or TrialTable((), ((),))
    grid = list(itertools.product(*(axis.values for axis in settings.sweep)))
    for row, values in itertools.product(table.rows, grid):
        pairs = zip(settings.swept_names, (*row, *values), strict=True)
        parameters = {name: str(value) for name, value in pairs if value is not None}
        identity = json.dumps([settings.given, parameters], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:20]
        yield Trial(known[key] if key in known else next(new_numbers), key, parameters)


class WorkerSlot(Struct, frozen=True):
    """A slot for one worker."""

    task: Task
    # Under --jobs_per_gpu, the slots of one layer are all on different GPUs.
    layer: int
    # The slots for the ps and the chief of a trial whose first worker runs here.
    helpers: tuple[Task, ...]


class TrialSlot(Struct, frozen=True):
    """A group of worker slots that runs one trial after another."""

    seats: tuple[WorkerSlot, ...]

    @property
    def node(self) -> str:
        return self.seats[0].task.node

    @property
    def nodes(self) -> set[str]:
        return {worker.task.node for worker in self.seats}

    @property
    def gpus(self) -> tuple[str, ...]:
        """The slot's GPUs on its first node."""
        return tuple(
            gpu for slot in self.seats if slot.task.node == self.node for gpu in slot.task.gpus
        )

    def whole(self, trial: Trial) -> Task:
        """Return the task that represents a trial. A one-process trial runs this very task."""
        trial_fields = {"index": trial.number, "gpus": self.gpus, "parameters": trial.parameters}
        return replace(self.seats[0].task, node_rank=0, rank=0, local_rank=0, **trial_fields)

    def tasks(self, settings: Settings, trial: Trial) -> list[Task]:
        """Return a trial's tasks, with ranks counted within the trial. The chief comes first."""
        if not settings.has_cluster_trials:
            return [self.whole(trial)]
        nodes, tasks = list(dict.fromkeys(worker.task.node for worker in self.seats)), []
        counts: Counter[str] = Counter()
        framework = FRAMEWORKS[settings.framework](settings)
        role = next(role for role in framework.roles if role.is_ranked)
        for rank, worker in enumerate(self.seats):
            node = worker.task.node
            ranks = {"node_rank": nodes.index(node), "rank": rank, "local_rank": counts[node]}
            tasks.append(replace(worker.task, role=role.name, kind=role.kind, index=rank, **ranks))
            counts[node] += 1
        counts.clear()
        for helper in self.seats[0].helpers:
            tasks.append(replace(helper, index=counts[helper.role], node_rank=0))
            counts[helper.role] += 1
        chief, name = framework.chief, TRIAL.task_name(trial.number)
        return [
            replace(
                task,
                trial=trial.number,
                parameters=trial.parameters,
                label=name if task.name == chief else f"{name}.{task.name}",
            )
            for task in sorted(tasks, key=lambda task: task.name != chief)
        ]


def worker_slots_of(settings: Settings, tasks: Sequence[Task]) -> list[WorkerSlot]:
    """Return the worker slots among the tasks that `place_tasks` gives for a sweep."""
    by_node: dict[str, dict[str, list[Task]]] = {}
    for task in sorted(tasks, key=lambda task: (task.node_rank, task.slot)):
        by_node.setdefault(task.node, {}).setdefault(task.role, []).append(task)
    worker_slots = []
    for roles in by_node.values():
        trial_tasks = roles.pop(framework_of(settings).driver.name, [])
        for index, task in enumerate(trial_tasks):
            helpers = tuple(
                helper
                for role_tasks in roles.values()
                for helper in role_tasks[index :: len(trial_tasks)]
            )
            worker_slots.append(
                WorkerSlot(task, index * settings.jobs_per_gpu // len(trial_tasks), helpers)
            )
    return worker_slots


def grouped(
    settings: Settings, worker_slots: Sequence[WorkerSlot]
) -> tuple[list[TrialSlot], list[WorkerSlot]]:
    """Return trial slots, and leftover worker slots that more nodes could complete.

    A trial spans nodes only if it does not fit on one.
    """
    size = settings.workers_per_trial
    rows: dict[tuple[int, str], list[WorkerSlot]] = {}
    for worker in worker_slots:
        rows.setdefault((worker.layer, worker.task.node), []).append(worker)
    pooled: dict[int, list[WorkerSlot]] = {}
    for (layer, _), row in rows.items():
        pooled.setdefault(layer, []).extend(row if len(row) < size else ())
    slots = [
        TrialSlot(tuple(row[start : start + size]))
        for row in (*rows.values(), *pooled.values())
        for start in range(0, len(row) - size + 1, size)
    ]
    # The first slot of every node comes first, so that a short grid spreads out.
    slots.sort(key=lambda slot: (slot.seats[0].task.slot, slot.seats[0].task.node_rank))
    return slots, [
        worker for row in pooled.values() for worker in row[len(row) - len(row) % size :]
    ]


def too_few_worker_slots(settings: Settings, worker_slots: Sequence[WorkerSlot]) -> Refused:
    workers = counted(len(worker_slots) // settings.jobs_per_gpu, "worker")
    return Refused(
        f"--workers_per_trial is {settings.workers_per_trial}, and the nodes have room for "
        f"{workers} in all. Lower it, or raise --num_nodes."
    )
