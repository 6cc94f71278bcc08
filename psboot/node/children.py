"""Adopting, reaping and killing the agent's descendants."""

import asyncio
import contextlib
import ctypes
import os
from collections.abc import Collection

from psboot import procfs
from psboot.node.threads import in_thread
from psboot.node.watchdog import Watchdog

_PR_SET_CHILD_SUBREAPER = 36


class Children:
    """Orphans of tasks are adopted by the agent, so nothing can slip out of its tree."""

    def __init__(self, watchdog: Watchdog) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._watchdog = watchdog
        self._exits: dict[int, asyncio.Future[int]] = {}
        # A task may exit before the thread that started it has told us its id.
        self._unclaimed: dict[int, int] = {}
        self._starting = 0
        self._sessions: set[int] = set()
        self._reaped = asyncio.Event()

    async def adopt(self, start: "asyncio.Future[int]") -> "tuple[int, asyncio.Future[int]]":
        """Return the id of a process that is being started, and its future exit code."""
        self._starting += 1
        try:
            pid = await start
            early = self._unclaimed.pop(pid, None)
        finally:
            self._starting -= 1
            if not self._starting:
                self._unclaimed.clear()
        exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        if early is None:
            self._exits[pid] = exit_code
        else:
            exit_code.set_result(early)
        self._sessions.add(pid)
        self._watchdog.watch(self._sessions)
        return pid, exit_code

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self._exits:
                    self._exits.pop(pid).set_result(code)
                elif self._starting:
                    self._unclaimed[pid] = code
        self._reaped.set()

    async def group_ended(self, group: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while True:
                os.killpg(group, 0)
                self._reaped.clear()
                # The group's last member may be reaped by a parent that is outside it.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._reaped.wait(), 1)

    async def kill_remains(self, session: int, marker: str) -> None:
        """Kill what one task left behind."""
        agent = os.getpid()

        def belongs(found: procfs.Stat) -> bool:
            is_orphan = found.parent == agent and procfs.is_marked(found.pid, marker)
            return is_orphan or found.session == session

        await in_thread(procfs.kill_family, belongs)
        self._sessions.discard(session)
        self._watchdog.watch(self._sessions)

    async def kill_all(self, spare: Collection[int] = ()) -> list[int]:
        """Kill every descendant but `spare` and theirs. Returns those that would not die."""
        agent = os.getpid()
        return await in_thread(procfs.kill_family, lambda found: found.parent == agent, spare)
