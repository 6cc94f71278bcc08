"""Finding and signalling processes through /proc.

psutil is not used: it would cost each agent 4 MB, and the watchdog runs without site-packages.
"""

import contextlib
import ctypes
import errno
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

# Set for everything an agent starts, to find processes that left their session and parent.
MARKER = "PSBOOT_OWNER"
# The job id that a task gets where its framework wants one and there is no Slurm.
NO_JOB = "0"
_TRACKER_SECONDS = 2
_PIDFD_SEND_SIGNAL = 424  # The same on every architecture.


class ProcessId(NamedTuple):
    """Identifies one process: a later one may reuse its pid, but not its start time too."""

    pid: int
    started: int


class Stat(NamedTuple):
    """The parts of /proc/PID/stat that psboot uses."""

    pid: int
    state: str
    parent: int
    session: int
    started: int
    # Clock ticks on a CPU, those of its reaped children included.
    cpu_ticks: int

    @property
    def id(self) -> ProcessId:
        return ProcessId(self.pid, self.started)


def read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    """Return None for a process that is gone or only waits to be reaped."""
    words = read(pid, "stat").rpartition(b")")[2].split()
    # A zombie with several threads is still tearing down, and may hold ports and GPU memory.
    if not words or (words[0] in (b"Z", b"X") and int(words[17]) <= 1):
        return None
    ticks = sum(map(int, words[11:15]))
    return Stat(pid, words[0].decode(), int(words[1]), int(words[3]), int(words[19]), ticks)


def find(process: ProcessId) -> Stat | None:
    """Return None if the process is gone, even if another has its pid now."""
    current = stat(process.pid)
    return current if current and current.id == process else None


def field(pid: int, file: str, name: str) -> str:
    """Return a `name: value` line's value from a file such as `status`, or "0"."""
    lines = (line.partition(":") for line in os.fsdecode(read(pid, file)).splitlines())
    return next((value.strip() for key, _, value in lines if key == name), "0")


def has_signal(pid: int, mask: str, number: int) -> bool:
    """Tell whether a signal is in a mask such as SigCgt, the signals that have a handler."""
    return bool(int(field(pid, "status", mask), 16) >> (number - 1) & 1)


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(pid, "cmdline")).split("\0")


def is_marked(pid: int, prefix: str) -> bool:
    """Tell whether a process has a marker. One in a job that a task submitted does not count."""
    environ, job = b"\0" + read(pid, "environ"), os.environ.get("SLURM_JOB_ID", NO_JOB)
    if b"\0SLURM_JOB_ID=" in environ and f"\0SLURM_JOB_ID={job}\0".encode() not in environ:
        return False
    return f"\0{MARKER}={prefix}".encode() in environ


def everyone() -> list[Stat]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return sorted(filter(None, map(stat, pids)), key=lambda process: (process.started, process.pid))


def descendants() -> list[Stat]:
    """Return this process's descendants, parents first, without looking at all the others."""
    own_pid = os.getpid()
    if not os.path.exists(
        f"/proc/{own_pid}/task/{own_pid}/children"
    ):  # Some kernels lack this file.
        return family(lambda process: process.parent == own_pid)
    members: list[Stat] = []
    seen: set[int] = set()
    # This process may adopt an orphan meanwhile, so repeat until no new child appears.
    while pids := [pid for pid in _children(own_pid) if pid not in seen]:
        for pid in pids:
            if pid not in seen and (process := stat(pid)):
                members.append(process)
                pids += _children(pid)
            seen.add(pid)
    # Check the ancestry again, since an unrelated process may have reused a pid meanwhile.
    return family(lambda process: process.parent == own_pid, among=members)


def threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def is_busy(pid: int) -> bool:
    """Tell whether any thread of a process runs, or waits for a CPU or a disk."""
    stats = (read(pid, f"task/{thread}/stat") for thread in threads(pid))
    return any(stat.rpartition(b") ")[2].startswith((b"R", b"D")) for stat in stats)


def _children(pid: int) -> list[int]:
    lists = (read(pid, f"task/{thread}/children") for thread in threads(pid))
    return [int(child) for children in lists for child in children.split()]


def family(
    is_root: Callable[[Stat], bool],
    spare: Collection[ProcessId] = (),
    among: Collection[Stat] | None = None,
) -> list[Stat]:
    """Return the processes that `is_root` picks and all their descendants, parents first."""
    children: dict[int, list[Stat]] = {}
    members: list[Stat] = []
    for process in everyone() if among is None else among:
        if process.id not in spare:
            (members if is_root(process) else children.setdefault(process.parent, [])).append(
                process
            )
    for member in members:
        members.extend(children.pop(member.pid, ()))
    return members


def send(process: ProcessId, number: int) -> None:
    """Signal a process if it is still there, and never a later one with its pid."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        # The handle stays with the process that had the pid when it was opened.
        handle = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if find(process) and not _send_through(handle, number):
                os.kill(process.pid, number)  # Before Linux 5.1, rely on the check above.
        finally:
            os.close(handle)


def _send_through(handle: int, number: int) -> bool:
    # conda's Python has no signal.pidfd_send_signal.
    call = map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, handle, number, 0, 0))
    was_sent = ctypes.CDLL(None, use_errno=True).syscall(*call) == 0
    return was_sent or ctypes.get_errno() == errno.ESRCH


def is_resource_tracker(pid: int) -> bool:
    """Tell whether this is the process that removes a dead Python's named shared memory."""
    return b"resource_tracker import main" in read(pid, "cmdline")


def kill_all(members: Callable[[], list[Stat]], patience: float = 20) -> list[Stat]:
    """Kill until nothing is left, since processes may fork meanwhile. Returns the survivors.

    A resource tracker first gets a moment to clean up after the others, and to exit by itself.
    """
    pause, waited = 0.002, 0.0
    while (left := members()) and waited < patience:
        for member in left:
            may_finish = waited < _TRACKER_SECONDS and is_resource_tracker(member.pid)
            send(member.id, signal.SIGCONT if may_finish else signal.SIGKILL)
        time.sleep(pause)
        waited, pause = waited + pause, min(pause * 2, 0.1)
    return left
