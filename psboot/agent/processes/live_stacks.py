"""The Python stacks of a task that goes on running. `python_hook` is the other end."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Sequence

from psboot.agent.processes.output import Output
from psboot.agent.processes.task_processes import TaskProcesses
from psboot.base import procfs

_ASK, _FORCE = signal.SIGRTMAX - 1, signal.SIGRTMAX - 2
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_MAX_PROCESSES = 64
_ANSWER_SECONDS = 2


def live_stacks(task: TaskProcesses, output: Output, scratch: str) -> dict[int, str]:
    """Return what each Python process says, by its id, parents first. Blocks."""
    members = task.members()
    pythons = [each for each in members if _has_the_hook(each.pid)][:_MAX_PROCESSES]
    paths = {each.pid: os.path.join(scratch, f"stacks-{each.pid}") for each in pythons}
    for pid, path in paths.items():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)  # A late answer to an earlier question.
        if (thread := _thread_of(pid)) and (call := _TGKILL.get(os.uname().machine)):
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, (call, pid, thread, _ASK)))
    deadline = time.monotonic() + _ANSWER_SECONDS
    while not all(map(os.path.exists, paths.values())) and time.monotonic() < deadline:
        time.sleep(0.01)
    return {each.pid: _answer(paths[each.pid]) or _forced(each, output) for each in pythons}


def _has_the_hook(pid: int) -> bool:
    """A container's runtime catches every signal too, and would pass ours on to kill a shell."""
    with contextlib.suppress(OSError):
        is_python = os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
        return is_python and (procfs.has_signal(pid, "SigCgt", _FORCE) or bool(_thread_of(pid)))
    return False


def _thread_of(pid: int) -> int | None:
    """Find the hook's thread by its mask: it blocks all but the one signal that it waits for."""
    threads: Sequence[str] = ()
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
    for thread in threads:
        mask = int(procfs.field(pid, f"task/{thread}/status", "SigBlk"), 16)
        if [mask >> (number - 1) & 1 for number in (_FORCE, _ASK, _ASK + 1)] == [1, 0, 1]:
            return int(thread)
    return None


def _answer(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _forced(process: procfs.Stat, output: Output) -> str:
    """Ask the fault handler, which needs no lock, and prints to the task's log."""
    is_caught = procfs.has_signal(process.pid, "SigCgt", _FORCE)
    # A thread of the trainer's that waits for the signal would take it as its own.
    if process.state in "Tt" or not is_caught or procfs.has_signal(process.pid, "SigBlk", _FORCE):
        return ""
    heard: list[bytes] = []
    output.listeners.append(heard.append)
    procfs.send(process.id, _FORCE)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while b"most recent call first" not in b"".join(heard) and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.1)  # It writes word by word.
    output.listeners.remove(heard.append)
    return b"".join(heard).decode(errors="replace")
