"""The backend for a new job in the foreground: the launcher runs srun and supervises it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Target
from psboot.backends.new_job import negotiate_job
from psboot.backends.slurm_backend import SlurmBackend
from psboot.backends.srun_agents import SrunAgents
from psboot.plan.request import Request
from psboot.protocol.node_facts import EVERY_NODE, NodeFacts
from psboot.slurm import site
from psboot.slurm.candidates import fitting
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.negotiation import Grant, Negotiation
from psboot.slurm.request import salloc_request, srun_job
from psboot.slurm.user_options import (
    cluster_asked_for,
    gpus_passed_on,
    gpus_per_node,
    grouped,
    passed_on,
)
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings

# With any of these options, a job on a whole node may not get all of the node's CPUs.
_CPU_LAYOUT_OPTIONS = (
    "-c",
    "--cpus-per",
    "--threads-per",
    "--hint",
    "--core-spec",
    "--thread-spec",
    "-S",
    "-B",
)


class SrunBackend(SlurmBackend):
    """Runs in a new job that ends when srun does.

    `srun --exclusive` gives its step only one CPU unless it is told a number. If that number or the
    GPU count depends on which nodes Slurm picks, salloc gets the job first (see `allocate.py`).
    """

    def negotiate(self, settings: Settings, own: Given) -> Target | None:
        found = None if settings.detach else negotiate_job(settings, own)
        if found is None:
            return None
        negotiation, grant, target = found
        return _direct_srun_target(negotiation, grant, target) or target

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name and settings.has_own_job and not settings.detach

    def request(self, target: Target, program: Sequence[str]) -> Request:
        if target.facts is None:
            return salloc_request(JobPlan.of(target.settings), program)
        srun = srun_job(JobPlan.of(target.settings), program)
        return Request(srun.words(), variables=target.facts.variables())

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=True)


def _direct_srun_target(negotiation: Negotiation, grant: Grant, target: Target) -> Target | None:
    """Return a target that srun can request directly, or None if salloc must get the job first.

    A direct request works only if the candidate nodes are alike, so that their CPUs, GPUs and
    addresses are known in advance.
    """
    settings = grant.settings
    kinds = fitting(settings, target.site.kinds_in(grant.partitions))
    # A node that is powered down may wake with another address.
    is_predictable = kinds and not any("~" in kind.state for kind in kinds) and grant.cpus
    has_special_layout = settings.node_order or settings.ps_nodes or settings.max_nodes
    if not is_predictable or gpus_passed_on(settings) or has_special_layout:
        return None
    # Before Slurm 25.05.2, such an srun gets its job, and then fails to make its step.
    if site.has_step_manager(target.site.config) and passed_on(settings, "--exclude", "-x"):
        return None
    asked = held = gpus_per_node(settings) or 0
    if settings.exclusive:
        held, cpus = kinds[0].gpus, kinds[0].cpus
        has_cpu_layout = any(
            name.startswith(_CPU_LAYOUT_OPTIONS) for name, _ in grouped(settings.slurm_arg)
        )
        if has_cpu_layout or any((kind.gpus, kind.cpus) != (held, cpus) for kind in kinds):
            return None
        if (
            settings.takes_all_gpus and asked != held
        ) or grant.cpus != cpus * settings.worker_nodes:
            return None
        settings = replace(settings, cpus_per_node=settings.cpus_per_node or cpus)
    with ThreadPoolExecutor() as pool:  # Slurm answers both questions at the same time.
        selection = [f"--partition={','.join(grant.partitions)}"]
        addresses = pool.submit(site.addresses, selection, cluster_asked_for(settings))
        answer = negotiation.tried(settings, grant.partitions) if settings.exclusive else grant
    if isinstance(answer, str) or (answer.partitions, answer.cpus) != (
        grant.partitions,
        grant.cpus,
    ):
        return None
    facts = NodeFacts(
        addresses.result(),
        gpus_held={EVERY_NODE: held},
        gpus_asked={EVERY_NODE: asked},
        owns_unlisted_gpus=settings.has_unlisted_gpus and settings.exclusive,
    )
    return replace(target, settings=settings, facts=facts) if facts.fits else None
