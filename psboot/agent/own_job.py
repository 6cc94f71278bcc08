"""What an agent asks of, and does to, the job that it runs in. It imports this only when it must."""

import contextlib

from psboot.agent.agent_config import AgentConfig
from psboot.backends.registry import backend_of
from psboot.lifecycle.scheduler import CLEANUP_SECONDS, JobEnd, JobPhase, JobState
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.view import RunView


class OwnJob:
    """An agent's job, through the run's backend. Its methods block, and raise SchedulerError."""

    def __init__(self, config: AgentConfig) -> None:
        self.settings, self.folder, self.view = config.settings, config.folder, RunView()
        self._config, self._identity = config, config.identity
        self._backend = backend_of(config.settings)

    def release(self) -> None:
        self._backend.release_nodes(self._identity.job_id, self._identity.step)

    def seconds_to_save(self) -> float | None:
        """Return the time that the site leaves the tasks, if its signal means a preemption."""
        job = self._state()
        if not (job.cause is JobEnd.PREEMPTED or (job.is_restarted and self.settings.detach)):
            return None
        seconds = job.grace_left
        if not seconds and "grace" not in self.settings.asked:
            seconds = self._backend.seconds_until_kill()
        return seconds - CLEANUP_SECONDS

    def end_if_first_node_is_lost(self) -> bool:
        """Return True once the job is over, or has done without this node."""
        config, first = self._config, self._identity.names[0]
        with contextlib.suppress(OSError):
            view = RunView(EventLog(self.folder).read())
            launch = next((each for each in view.launches if each.name == config.launch), None)
            if launch and (launch.over or self._identity.name in launch.left):
                return True
        job = self._state()
        if job.is_restarted or job.phase not in (JobPhase.RUNNING, JobPhase.SUSPENDED):
            return True
        if first in job.nodes:
            return False
        with contextlib.suppress(OSError):
            lost = events.Interrupted("failed", by="slurm", node=first)
            EventLog(self.folder, self.settings.submission).add(lost)
        self.release()
        return True

    def _state(self) -> JobState:
        job = self._identity.job_id
        return self._backend.scheduler(self, None, job).describe(job)
