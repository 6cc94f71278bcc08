"""A run inside the user's own salloc or sbatch job: it is one step of that."""

import os
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Sighting, Target
from psboot.backends.slurm import SlurmBackend, SrunAgents, job_of
from psboot.base.errors import Refused
from psboot.base.text import counted
from psboot.plan.layout import expected_gpus
from psboot.runs.record import RunRecord
from psboot.slurm import site
from psboot.slurm.request import Request, client_environment, srun_request
from psboot.slurm.resources import gpus_per_node
from psboot.spec.arguments import Given
from psboot.spec.options import options_of
from psboot.spec.settings import Resources, Settings


class AllocationBackend(SlurmBackend):
    """The job is the user's, so only the step is ever cancelled."""

    def target(self, settings: Settings, own: Given) -> Target | None:
        job, held = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NUM_NODES", "")
        if not job or settings.detach or not site.has_client():
            return None
        if held.isdecimal() and settings.num_nodes > int(held):
            raise Refused(
                f"--num_nodes is {settings.num_nodes}, but job {job}, which this shell is in, has "
                f"{counted(int(held), 'node')}. Lower it, or submit a new job with --detach."
            )
        # Site defaults describe new jobs; here the allocation decides.
        unset = {
            name: option.default
            for name, option in options_of(Resources).items()
            if name != "num_nodes" and not own.on_command_line(name)
        }
        settings = replace(settings, **unset, backend=self.name, in_allocation=True)
        if int(os.environ.get("SLURM_STEP_ID", "-1")) in range(0xFFFFFFF0):
            # We are inside a step, such as `srun --pty bash`, and would wait for it for ever.
            settings = replace(settings, slurm_arg=("--overlap", *settings.slurm_arg))
        gpus = expected_gpus(settings, gpus_per_node(settings))
        return Target(
            settings, gpus, [f"using Slurm, inside job {job}"], site.cluster_name_if_known()
        )

    def has_run(self, settings: Settings) -> bool:
        return settings.in_allocation

    def request(self, target: Target, program: Sequence[str], *, stdin: str = "0") -> Request:
        return srun_request(target.settings, program, stdin=stdin)  # A test would be of a new job.

    def environment(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        return client_environment(environ, new_job=False)

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=False)

    def _ask_slurm(self, run: RunRecord) -> Sighting:
        job, launch = job_of(run), run.view.launch
        info = job.info() if job else None
        if job is None or info is None or info.over:
            return Sighting(is_alive=False, job=info)
        return Sighting(launch is not None and job.has_step(launch.event.step))

    def force_stop(self, run: RunRecord) -> bool:
        job, launch = job_of(run), run.view.launch
        if job and launch:
            job.cancel(launch.event.step)
        return bool(job and launch)
