"""Finding and killing processes through /proc.

psutil would cost each agent 4 MB and the watchdog its independence from site-packages.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

# Set for everything an agent starts, to find processes that left their session and parent.
MARKER = "PSBOOT_OWNER"


class Stat(NamedTuple):
    """The parts of /proc/PID/stat that psboot uses."""

    pid: int
    state: str
    parent: int
    session: int
    started: int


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
    return Stat(pid, words[0].decode(), int(words[1]), int(words[3]), int(words[19]))


def is_marked(pid: int, prefix: str) -> bool:
    return f"\0{MARKER}={prefix}".encode() in b"\0" + read(pid, "environ")


def family(is_root: Callable[[Stat], bool], spare: Collection[int] = ()) -> list[Stat]:
    """Return the processes that `is_root` picks and all their descendants, parents first."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    everyone = [found for pid in pids if pid not in spare and (found := stat(pid))]
    children: dict[int, list[Stat]] = {}
    members: list[Stat] = []
    for process in sorted(everyone, key=lambda process: (process.started, process.pid)):
        (members if is_root(process) else children.setdefault(process.parent, [])).append(process)
    for member in members:
        members.extend(children.pop(member.pid, ()))
    return members


def send(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative. It may be gone already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_family(
    is_root: Callable[[Stat], bool], spare: Collection[int] = (), patience: float = 20
) -> list[int]:
    """Kill until nothing is left, since processes may fork meanwhile. Returns the survivors."""
    deadline, pause = time.monotonic() + patience, 0.002
    while (members := family(is_root, spare)) and time.monotonic() < deadline:
        for member in members:
            send(member.pid, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
    return [member.pid for member in members]
