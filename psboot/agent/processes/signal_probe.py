"""Finding out whether Slurm has sent a signal to every process of the step.

Some sites signal only the agent, and others all its descendants, one after the other. An idle child
that blocks all signals keeps them pending, where the agent can read them from /proc.
"""

import asyncio
import os
import signal
import time

from psboot.agent.processes.children import Children
from psboot.base import procfs
from psboot.base.threads import in_thread

# How long Slurm may take from the agent to its last descendant.
_SPREAD_SECONDS = 0.2
_MAX_STEP_DAEMON_SECONDS = 2


class SignalProbe:
    """A `cat` that waits on a pipe from the agent, and ends with it."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._pid = self._pipe = 0

    async def start(self) -> None:
        reader, self._pipe = os.pipe()
        start = in_thread(
            lambda: os.posix_spawn(
                "/bin/cat",
                ["cat"],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0)],
                setsigmask=signal.valid_signals(),
            )
        )
        self._pid = (await self._children.adopt(start, is_helper=True)).id.pid
        os.close(reader)

    async def also_got(self, number: int) -> bool:
        """Tell whether the tasks got a signal too. A second USR1 could cause a second save."""
        await asyncio.sleep(_SPREAD_SECONDS)
        if not self._is_pending(number):
            return False
        self._pid = 0
        os.close(self._pipe)  # A pending signal cannot be cleared from outside, so start anew.
        await self.start()
        return True

    async def got_term(self) -> bool:
        """Tell whether Slurm is sending TERM to every process.

        It signals the agent last, and a task can exit before that. So first wait until slurmstepd,
        the agent's parent, has nothing more to do.
        """
        deadline = time.monotonic() + _MAX_STEP_DAEMON_SECONDS
        while self._pid and procfs.is_busy(os.getppid()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return self._is_pending(signal.SIGTERM)

    def _is_pending(self, number: int) -> bool:
        return bool(self._pid) and procfs.has_signal(self._pid, "ShdPnd", number)
