"""Ends a detached job whose first node is lost, where Slurm would keep it on the other nodes.

Under --no-kill, Slurm only takes a failed node out of the job. If that node ran the coordinator and
the batch script, nothing is left to end the job but the other agents.
"""

import asyncio
import contextlib
import time

from psboot.agent.agent_config import AgentConfig
from psboot.agent.own_job import OwnJob
from psboot.base.errors import SchedulerError
from psboot.base.threads import first_of, in_background, in_thread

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
        with contextlib.suppress(SchedulerError):
            if await in_thread(OwnJob(config).end_if_first_node_is_lost):
                return
