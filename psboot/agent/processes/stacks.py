"""Getting the Python stacks of a hung task, through Python's fault handler."""

import contextlib
import re
import resource
import signal
import time

from psboot.agent.processes.task_processes import TaskProcesses
from psboot.base import procfs

_MAX_PROCESSES = 32
_DUMP_SECONDS = 2


def freeze(task: TaskProcesses) -> list[procfs.Stat]:
    """Stop each process of a task. Returns them as they were before. Blocks."""
    members = task.members()
    for member in members:
        procfs.send(member.id, signal.SIGSTOP)
    return members


def abort_pythons(task: TaskProcesses) -> None:
    """Make each Python process of a frozen task print its stacks and die. Blocks."""
    members = freeze(task)  # Again, for a child that was forked meanwhile.
    pythons = [
        member.id
        for member in members
        if b"python" in procfs.read(member.pid, "maps")
        and not procfs.is_resource_tracker(member.pid)
    ]
    # One at a time, so that stacks do not interleave; children first, while their parent lives.
    for python in reversed(pythons[:_MAX_PROCESSES]):
        with contextlib.suppress(OSError):
            resource.prlimit(python.pid, resource.RLIMIT_CORE, (0, 0))
        procfs.send(python, signal.SIGABRT)
        procfs.send(python, signal.SIGCONT)
        deadline = time.monotonic() + _DUMP_SECONDS
        while procfs.find(python) and time.monotonic() < deadline:
            time.sleep(0.01)  # Not our child, so there is no exit to wait on.
    task.kill()


def main_thread_frames(dump: str) -> tuple[str, ...]:
    """Return the innermost frame of each process's main thread, which is printed last."""
    processes = dump.split("Fatal Python error: Aborted")[1:]
    frames = (re.findall(r"most recent call first\):\n  (File .*)", text) for text in processes)
    return tuple(sorted({threads[-1] for threads in frames if threads}))


def save(path: str, dump: str) -> None:
    with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
        file.write(dump or "No stacks: this task is not Python, or has no fault handler.\n")
