"""Settling what a new job asks for, for srun and sbatch alike."""

import os
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from psboot.backends.backend import Target
from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.layout import expected_gpus, node_slots
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.request import Request, client_environment
from psboot.slurm.resources import candidates, complete, gpus_per_node, passed_on
from psboot.spec.settings import Settings


def new_job_target(settings: Settings) -> Target | None:
    kinds = _ask_site(settings)
    if kinds is None:
        return None
    settings, notes = complete(replace(settings, backend="slurm"), kinds)
    eligible = candidates(settings, kinds)
    gpus = expected_gpus(settings, gpus_per_node(settings))
    whole_nodes: Sequence[site.NodeKind] = ()
    cpu_options = ("--cpus-per-task", "-c", "--cpus-per-gpu")
    if settings.cpus_per_node is None and passed_on(settings, *cpu_options) is None:
        if not settings.exclusive:
            most = max((kind.gpus for kind in eligible), default=0)
            on_first = ["?"] * most if gpus_per_node(settings) is None else gpus[0]
            settings = replace(settings, cpus_per_node=len(node_slots(settings, 0, on_first)))
        elif eligible and not settings.detach:
            # `srun --exclusive` alone confines the step to one CPU, and refuses --whole.
            whole_nodes = eligible
            settings = replace(settings, cpus_per_node=min(kind.cpus for kind in eligible))
    notes = ["; ".join(["using Slurm", *notes])]
    return Target(settings, gpus, notes, site.cluster_name_if_known(), whole_nodes)


def _ask_site(settings: Settings) -> list[site.NodeKind] | None:
    """Return None only where there is no cluster. A login node must never train by accident."""
    configured = site.configuration(os.environ)
    if not site.has_client():
        if configured:
            raise Refused(
                f"Slurm is configured here ({configured}), but srun is not on PATH. Load your "
                "site's Slurm module, or use --backend=local to really run on this machine."
            )
        return None
    cluster = passed_on(settings, "--clusters", "--cluster", "-M")
    try:
        return site.node_kinds(("-M", cluster) if cluster else ())
    except SlurmError as error:
        if not configured and "configuration source" in str(error):
            return None
        raise Refused(
            f"Slurm does not answer: {error}. Try again later, or use --backend=local to "
            "really run on this machine."
        ) from None


def granted_request(target: Target, build: Callable[[Settings], Request]) -> Request:
    """Return the request, once Slurm has said that it could grant it some day."""
    settings = target.settings
    request = build(settings)
    refusal = _refusal(request)
    if refusal and target.whole_nodes:
        try:
            usable = site.usable_cpus(target.whole_nodes)
        except SlurmError:
            usable = None
        if usable and usable != settings.cpus_per_node:
            request = build(replace(settings, cpus_per_node=usable))
            refusal = _refusal(request)
    if refusal:
        gres = f" with {settings.gres} each" if settings.gres not in (None, "none") else ""
        raise Refused(
            f"Slurm will not grant {counted(settings.num_nodes, 'node')}{gres}: {refusal}. "
            "Compare --num_nodes, --gres, --partition and the other Slurm options with `sinfo -Nl`."
        )
    return request


def _refusal(request: Request) -> str | None:
    try:
        call(request.test_only(), client_environment(os.environ, new_job=True), request.script)
    except SlurmError as error:
        # Nodes that are down or reserved come back, so that job may wait for them.
        if "Required node not available" not in str(error):
            return str(error)
    return None
