"""The GPUs that came, against those that were asked for and those that the job holds."""

from collections.abc import Sequence

from psboot.base.text import counted, listed
from psboot.plan.layout import node_slots
from psboot.plan.tasks import NodeReport
from psboot.protocol.events import Failure
from psboot.protocol.node_facts import NodeFacts, per_node
from psboot.spec.settings import Settings

_HINT = "Run `psboot doctor --num_nodes N`. To keep off the node, add --slurm_arg=--exclude={}."


def shortage(facts: NodeFacts, reports: Sequence[NodeReport]) -> Failure | None:
    """Return the failure of the first node that has fewer GPUs than were asked for."""
    asked = per_node(facts.gpus_asked, (report.name for report in reports))
    for report in reports:
        wanted = max(asked[report.name], len(report.gpus) + report.missing_gpus)
        if len(report.gpus) < wanted:
            had = f"has {len(report.gpus)} of the {counted(wanted, 'GPU')} asked for"
            reason = f"node {report.name} {had}: {_likely_cause(report)}"
            return Failure("setup", reason, report.name, hint=_HINT.format(report.name))
    if (found := sum(len(report.gpus) for report in reports)) < facts.gpus_asked_in_all:
        least = min(reports, key=lambda report: len(report.gpus))
        had = f"the nodes have {found:,} of the {counted(facts.gpus_asked_in_all, 'GPU')} asked for"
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


def unused(settings: Settings, facts: NodeFacts, reports: Sequence[NodeReport]) -> str | None:
    """Return a warning if the job holds GPUs that no task will get. Raises Refused."""
    held = per_node(facts.gpus_held, (report.name for report in reports))
    idle, is_within_reach = {}, False
    for rank, report in enumerate(reports):
        used = len({gpu for slot in node_slots(settings, rank, report.gpus) for gpu in slot.gpus})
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
    return f"warning: the job holds {counted(sum(idle.values()), 'GPU')} that no task uses ({where}); {fix}"
