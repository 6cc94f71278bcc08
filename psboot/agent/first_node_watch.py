"""Ends a detached job whose first node is lost, where Slurm would keep it on the other nodes.

Under --no-kill, Slurm only takes a failed node out of the job. If that node ran the coordinator and
the batch script, nothing is left to end the job but the other agents.
"""

import asyncio
import contextlib
import time

from psboot.agent.agent_config import AgentConfig
from psboot.base.threads import first_of, in_background, in_thread
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.view import RunView
from psboot.slurm import hostlist
from psboot.slurm.commands import SlurmError
from psboot.slurm.jobs import Job

# The agents take turns, so that Slurm gets one question in this time from all of them together.
_TURN_SECONDS = 5
# Slurm gives up a silent node after its SlurmdTimeout, which is some minutes.
_PATIENCE_SECONDS = 3600


async def end_job_if_first_node_is_lost(config: AgentConfig, signalled: asyncio.Event) -> None:
    """Wait for Slurm's word, since it may be this node that is cut off, from a run that goes on."""
    identity, told_to_stop = config.identity, in_background(signalled.wait())
    deadline, turns = time.monotonic() + _PATIENCE_SECONDS, identity.rank - 1
    while time.monotonic() < deadline and not await first_of(
        told_to_stop, timeout=turns * _TURN_SECONDS
    ):
        turns = config.settings.worker_nodes - 1
        with contextlib.suppress(SlurmError):
            if await in_thread(_end_if_lost, config):
                return


def _end_if_lost(config: AgentConfig) -> bool:
    """Return True once the job is over, or has done without this node. Raises SlurmError."""
    with contextlib.suppress(OSError):
        view = RunView(EventLog(config.folder).read())
        launch = next((each for each in view.launches if each.name == config.launch), None)
        if launch and (launch.over or config.identity.name in launch.left):
            return True
    job, first = Job(config.identity.job_id), config.identity.names[0]
    info = job.info()
    if info is None or info.state not in ("RUNNING", "SUSPENDED"):
        return True
    if first in hostlist.expand(info.nodes) or info.restarts != config.identity.restarts:
        return info.restarts != config.identity.restarts
    with contextlib.suppress(OSError):
        lost = events.Interrupted("failed", by="slurm", node=first)
        EventLog(config.folder, config.settings.submission).add(lost)
    job.cancel()
    return True
