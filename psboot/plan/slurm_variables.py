"""Builds the Slurm variables that a task would have if srun had started one task per worker."""

import itertools

from psboot.plan.tasks import Context
from psboot.spec.settings import Settings

# Prefixes of other variables that give a process its rank. Inherited, they hold the agent's rank.
OTHER_RANK_VARIABLES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_")


def slurm_world(settings: Settings, context: Context) -> dict[str, str]:
    task, nodes = context.task, context.cluster.nodes
    counts = list(nodes.values())
    runs = ((count, len(list(same))) for count, same in itertools.groupby(counts))
    per_node = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    first_rank, workers_on_node = sum(counts[: task.node_rank]), nodes.get(task.node, 1)
    names = ",".join("localhost" if settings.on_one_host else node for node in nodes)
    groups = {
        ("PROCID",): max(task.rank, 0),
        ("LOCALID",): max(task.local_rank, 0),
        ("NODEID",): task.node_rank,
        ("GTIDS",): ",".join(map(str, range(first_rank, first_rank + workers_on_node))),
        ("NTASKS", "NPROCS", "STEP_NUM_TASKS"): sum(counts),
        ("NTASKS_PER_NODE",): workers_on_node,
        ("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"): per_node,
        ("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"): len(nodes),
        ("NODELIST", "JOB_NODELIST", "STEP_NODELIST"): names,
        ("CPUS_PER_TASK",): context.cpus,
    }
    return {f"SLURM_{name}": str(value) for group, value in groups.items() for name in group}
