"""A new job in the foreground: the launcher runs srun, and stays with it."""

from collections.abc import Mapping, Sequence

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.backend import Target
from psboot.backends.new_job import granted_request, new_job_target
from psboot.backends.slurm import SlurmBackend, SrunAgents
from psboot.slurm.request import Request, srun_request
from psboot.spec.arguments import Given
from psboot.spec.settings import Settings


class SrunBackend(SlurmBackend):
    """The job ends with srun."""

    def target(self, settings: Settings, _own: Given) -> Target | None:
        return None if settings.detach else new_job_target(settings)

    def has_run(self, settings: Settings) -> bool:
        return settings.backend == self.name and not (settings.detach or settings.in_allocation)

    def request(self, target: Target, program: Sequence[str], *, stdin: str = "0") -> Request:
        return granted_request(target, lambda wanted: srun_request(wanted, program, stdin=stdin))

    def start(
        self, _settings: Settings, argv: Sequence[str], env: Mapping[str, str]
    ) -> AgentProcesses:
        return SrunAgents(argv, env, owns_job=True)
