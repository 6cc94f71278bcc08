"""Finding, measuring and killing the processes of one task, including its orphans."""

import contextlib
import os
import re

from msgspec import Struct

from psboot.base import procfs
from psboot.base.procfs import ProcessId, Stat

_SIZES = rb"Vm(RSS|HWM):\s*([0-9]+)"


class TaskProcesses(Struct, frozen=True):
    """Finds a task's processes. It looks only among the agent's descendants."""

    leader: ProcessId
    marker: str
    # The inode of the pipe that takes the task's output.
    output: int

    def members(self) -> list[Stat]:
        """Return the task's processes, parents first. Blocks."""
        agent = os.getpid()
        descendants = procfs.descendants()
        # Once a session is empty, its number can go to another task.
        is_reused = any(
            process.pid == self.leader.pid and process.id != self.leader for process in descendants
        )

        def belongs(process: Stat) -> bool:
            if process.session == self.leader.pid and not is_reused:
                return True
            is_orphan = process.parent == agent
            return is_orphan and (
                procfs.is_marked(process.pid, self.marker) or self._writes_to_output(process)
            )

        return procfs.family(belongs, among=descendants)

    def is_main_python(self, pid: int) -> bool:
        """Tell whether a process is alive, and was not started by another Python of the task. Blocks."""
        parents = {member.pid: member.parent for member in self.members()}
        ancestor = parents.get(pid)
        while ancestor in parents:
            if procfs.read(ancestor, "comm").startswith(b"python"):
                return False
            ancestor = parents[ancestor]
        return pid in parents

    def kill(self) -> list[Stat]:
        """Kill the task's processes, and return those that survive. Blocks."""
        return procfs.kill_all(self.members)

    def work_done(self) -> tuple[float, int]:
        """Return the CPU seconds used, and the bytes read and written, so far. Blocks."""
        members = self.members()
        seconds = sum(member.cpu_ticks for member in members) / os.sysconf("SC_CLK_TCK")
        counts = (procfs.field(m.pid, "io", name) for m in members for name in ("rchar", "wchar"))
        return seconds, sum(map(int, counts))

    def usage(self) -> tuple[int, int, float]:
        """Return the resident bytes, the peak of the largest process, and CPU seconds. Blocks."""
        members = self.members()
        sizes = [dict(re.findall(_SIZES, procfs.read(member.pid, "status"))) for member in members]
        resident = sum(int(size.get(b"RSS", 0)) for size in sizes)
        peak = max((int(size.get(b"HWM", 0)) for size in sizes), default=0)
        seconds = sum(member.cpu_ticks for member in members) / os.sysconf("SC_CLK_TCK")
        return 1024 * resident, 1024 * peak, seconds

    def _writes_to_output(self, process: Stat) -> bool:
        for stream in (1, 2):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/{stream}") == f"pipe:[{self.output}]":
                    return True
        return False
