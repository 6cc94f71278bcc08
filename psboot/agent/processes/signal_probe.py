"""Telling whether a signal that the agent got has reached its tasks as well.

Some sites signal the agent alone, and others every descendant. A second USR1 could make a trainer
save or requeue twice, so an idle child that blocks all signals bears witness.
"""

import asyncio
import os
import signal

from psboot.agent.processes.children import Children
from psboot.base import procfs
from psboot.base.threads import in_thread

# Slurm signals the processes one after the other.
_SPREAD_SECONDS = 0.2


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
        await asyncio.sleep(_SPREAD_SECONDS)
        if not self._pid or not procfs.has_signal(self._pid, "ShdPnd", number):
            return False
        self._pid = 0
        os.close(self._pipe)  # A pending signal cannot be cleared from outside.
        await self.start()
        return True
