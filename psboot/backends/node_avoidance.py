"""Keeps a new job off the nodes that earlier runs have found faulty."""

from msgspec.structs import replace

from psboot.base.text import listed
from psboot.runs import bad_nodes
from psboot.slurm import hostlist
from psboot.slurm.candidates import fitting
from psboot.slurm.negotiation import Grant, Negotiation
from psboot.slurm.site import Site
from psboot.slurm.user_options import passed_on


def avoiding_bad_nodes(
    negotiation: Negotiation, grant: Grant, site: Site
) -> tuple[Grant, list[str]]:
    """Return the grant with those nodes excluded, if the job can still run, and a note about them."""
    plan, remembered = grant.settings, bad_nodes.remembered(site.name)
    if not remembered or plan.node_order or passed_on(plan, "--nodelist", "-w", "--nodefile", "-F"):
        return grant, []
    kinds = [kind for kind in fitting(plan, site.kinds_in(grant.partitions)) if kind.is_available]
    typed = passed_on(plan, "--exclude", "-x")
    try:
        usable = {node for kind in kinds for node in hostlist.expand(kind.nodes)}
        usable -= set(hostlist.expand(typed) if typed else ())
    except ValueError:
        return grant, []
    if not (bad := [node for node in remembered if node in usable]):
        return grant, []
    why = f"{listed(bad)} had GPU errors in the last {bad_nodes.DAYS} days"
    option = f"--exclude={','.join(filter(None, (typed, *bad)))}"
    if len(usable) - len(bad) >= plan.worker_nodes:
        answer = negotiation.tried(
            replace(plan, slurm_arg=(*plan.slurm_arg, option)), grant.partitions
        )
        if not isinstance(answer, str):
            undo = f"remove its file from {bad_nodes.folder_of(site.name)}"
            return answer, [f"{why}, so the job keeps off; to use a node again, {undo}"]
    return grant, [f"{why}, but the job could not run without"]
