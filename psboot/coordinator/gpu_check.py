"""Checking the GPUs that the agents found against those that were requested and allocated."""

from msgspec.structs import replace

from psboot.base.text import counted, listed
from psboot.coordinator.shared.blame import gpu_fault_failure
from psboot.coordinator.shared.state import SharedState
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import NodeReport
from psboot.protocol.events import Failure
from psboot.protocol.node_facts import NodeFacts, per_node

_HINT = "Run `psboot doctor --num_nodes N`. To keep off the node, add --slurm_arg=--exclude={}."


def evict_unhealthy_nodes(state: SharedState, facts: NodeFacts) -> Failure | None:
    """Evict each node with missing or faulty GPUs. Returns a failure if the run cannot go on."""
    nodes = state.nodes
    asked = per_node(facts.gpus_asked, nodes.names)
    # Check the spares first, so that a faulty spare never replaces a worker node.
    for node in (*nodes.spares, *nodes.workers):
        report = nodes.reports[node]
        wanted = max(asked[node], len(report.gpus) + report.missing_gpus)
        if len(report.gpus) < wanted:
            had = f"has {len(report.gpus)} of the {counted(wanted, 'GPU')} asked for"
            reason = f"node {node} {had}: {_likely_cause(report)}"
            failure = Failure("setup", reason, node, hint=_HINT.format(node))
            # The agent has reserved no ports for these GPUs.
            nodes.reports[node] = replace(report, gpus=())
        elif report.gpu_faults:
            failure = gpu_fault_failure(node, report.gpu_faults)
            is_sweep = framework_of(state.settings).driver.is_queued
            if is_sweep and not nodes.spares and len(report.gpu_faults) < len(report.gpus):
                continue  # The node's other GPUs can still run trials.
        else:
            continue
        if not state.try_evict(failure):
            return failure
    reports = list(nodes.reports.values())
    total = sum(len(report.gpus) for report in reports)
    if (
        total < facts.gpus_asked_in_all
        and len(nodes.workers + nodes.spares) == state.settings.worker_nodes
    ):
        least = min(reports, key=lambda report: len(report.gpus))
        had = f"the nodes have {total:,} of the {counted(facts.gpus_asked_in_all, 'GPU')} asked for"
        reason = f"{had}, and {least.name} the fewest: {_likely_cause(least)}"
        return Failure("setup", reason, least.name, hint=_HINT.format(least.name))
    return None


def _likely_cause(report: NodeReport) -> str:
    if report.missing_gpus:
        return "the driver shows fewer cards than Slurm granted, so one may have failed"
    if report.gpus:
        return "Slurm gave the step only some; a task prolog or an --srun_arg may narrow them"
    return (
        "no variable such as CUDA_VISIBLE_DEVICES names any; see the site's gres.conf and prologs"
    )


def unused(state: SharedState, facts: NodeFacts) -> str | None:
    """Return a warning if the job holds GPUs that no task will get. Raises Refused."""
    reports = state.nodes.assigned_reports()
    held = per_node(facts.gpus_held, (report.name for report in reports))
    tasks = (*state.nodes.tasks(), *state.nodes.tasks(lasting=True))
    in_use = {(task.node, gpu) for task in tasks for gpu in task.gpus}
    idle, is_within_reach = {}, False
    for report in reports:
        used = sum((report.name, gpu) in in_use for gpu in set(report.gpus))
        is_within_reach |= used < len(report.gpus)
        if (count := max(held[report.name], len(report.gpus)) - used) > 0:
            idle[report.name] = count
    if not idle:
        return None
    where = listed((f"{count} on {node}" for node, count in idle.items()), 4)
    fix = (
        "see --workers_per_node and --gpus_per_worker"
        if is_within_reach
        else "a whole node comes with all its GPUs, so ask for them all (--gres), or share nodes"
    )
    if idle.keys() <= set(state.nodes.servers):
        fix = "choose nodes without GPUs for the ps (--ps_partition)"
    return f"warning: the job holds {counted(sum(idle.values()), 'GPU')} that no task uses ({where}); {fix}"
