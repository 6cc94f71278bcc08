"""Adopting, reaping and killing the agent's descendants."""

import asyncio
import contextlib
import ctypes
import os
import resource
from typing import NamedTuple

from psboot.agent.processes.watchdog import Watchdog
from psboot.base import procfs
from psboot.base.procfs import ProcessId, Stat
from psboot.base.threads import in_thread

_PR_SET_CHILD_SUBREAPER = 36


class Child(NamedTuple):
    """A process that the agent started."""

    id: ProcessId
    exit_code: "asyncio.Future[int]"
    # The kernel's resource usage figures, once the process has exited.
    usage: list[resource.struct_rusage]

    def ended(self, code: int, usage: resource.struct_rusage) -> None:
        self.usage.append(usage)
        self.exit_code.set_result(code)


class Children:
    """The agent's process tree. The agent adopts its tasks' orphans, so that it can kill them."""

    def __init__(self, watchdog: Watchdog) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._watchdog = watchdog
        self._exits: dict[int, Child] = {}
        # A task may exit before the thread that started it has told us its id.
        self._unclaimed: dict[int, tuple[int, resource.struct_rusage]] = {}
        self._starting = 0
        self._leaders: set[ProcessId] = set()
        # The processes that outlast the attempts: these, and any with one of the lasting markers.
        self._helpers: set[ProcessId] = set()
        self.lasting_markers: set[str] = set()

    async def adopt(self, start: "asyncio.Future[int]", *, is_helper: bool = False) -> Child:
        """Take charge of a process that is being started. A helper outlasts the attempts."""
        self._starting += 1
        try:
            pid = await start
            early = self._unclaimed.pop(pid, None)
        finally:
            self._starting -= 1
            if not self._starting:
                self._unclaimed.clear()
        # The pid cannot be reused until the child is reaped. An exited child gets an id that
        # matches no process.
        stat = procfs.stat(pid) if early is None else None
        child = Child(stat.id if stat else ProcessId(pid, -1), asyncio.Future(), [])
        if early is None:
            self._exits[pid] = child
        else:
            child.ended(*early)
        if is_helper:
            self._helpers.add(child.id)
            child.exit_code.add_done_callback(lambda _: self.forget(child.id))
        self._leaders.add(child.id)
        self._watchdog.watch(self._leaders)
        return child

    def keep_descendants(self) -> None:
        """Let all current descendants outlast the attempts, since a daemon may hide its marker."""
        self._helpers.update(process.id for process in procfs.descendants())

    def forget(self, leader: ProcessId) -> None:
        """Tell the watchdog that a session is no longer ours."""
        self._leaders.discard(leader)
        self._helpers.discard(leader)
        self._watchdog.watch(self._leaders)

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, code = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid in self._exits:
                    self._exits.pop(pid).ended(code, ended[2])
                elif self._starting:
                    self._unclaimed[pid] = code, ended[2]

    async def kill_all(self, *, helpers_too: bool) -> list[Stat]:
        """Kill the descendants, and return those that would not die."""
        agent, kept = os.getpid(), () if helpers_too else self._helpers
        markers = () if helpers_too else tuple(self.lasting_markers)

        def is_to_kill(process: Stat) -> bool:
            return process.parent == agent and not any(
                procfs.is_marked(process.pid, marker) for marker in markers
            )

        return await in_thread(procfs.kill_all, lambda: procfs.family(is_to_kill, kept))
