"""Getting the Python stacks of a task, for `psboot stacks` and after a hang.

The thread of `python_hook` is asked first. Where that cannot answer, Python's fault handler prints
the stacks to the task's output.
"""

import contextlib
import ctypes
import os
import re
import resource
import signal
import time
from collections.abc import Callable

from psboot.agent.processes.output import Output
from psboot.agent.processes.task_processes import TaskProcesses
from psboot.base import procfs
from psboot.base.procfs import Stat
from psboot.base.waiting import wait_until

# These match the signals in python_hook/sitecustomize.py.
_TO_THREAD, _TO_FAULT_HANDLER = signal.SIGRTMAX - 1, signal.SIGRTMAX - 2
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
_MAX_PROCESSES = 64
_ANSWER_SECONDS = 2


def live_stacks(task: TaskProcesses, output: Output, scratch: str) -> list[str]:
    """Return the stacks of each Python process, parents first, and leave it running. Blocks."""
    pythons = [process for process in task.members() if _has_hook(process.pid)][:_MAX_PROCESSES]
    files = {process: _ask_thread(process.pid, scratch) for process in pythons}
    _wait_for_answer(lambda: all(map(os.path.exists, filter(None, files.values()))))
    return [_read(file) or _ask_fault_handler(process, output) for process, file in files.items()]


def freeze(task: TaskProcesses) -> list[Stat]:
    """Pause each process of a task. Returns them as they were before. Blocks."""
    members = task.members()
    for member in members:
        procfs.send(member.id, signal.SIGSTOP)
    return members


def last_stacks(task: TaskProcesses, output: Output) -> list[str]:
    """Return the stacks of each Python process of a frozen task, and kill the task. Blocks."""
    pythons = [
        process
        for process in freeze(task)  # Again, for a child that was forked meanwhile.
        if b"python" in procfs.read(process.pid, "maps")
        and not procfs.is_resource_tracker(process.pid)
    ]
    # Children go first, while their parent lives.
    stacks = [
        _ask_fault_handler(process, output, may_abort=True)
        for process in reversed(pythons[:_MAX_PROCESSES])
    ]
    task.kill()
    return stacks


def main_thread_frames(stacks: list[str]) -> tuple[str, ...]:
    """Return the innermost frame of each process's main thread, which is printed last."""
    frames = (re.findall(r"most recent call first\):\n  (File .*)", text) for text in stacks)
    return tuple(sorted({threads[-1] for threads in frames if threads}))


def save(path: str, stacks: list[str]) -> None:
    with contextlib.suppress(OSError), open(path, "w", encoding="utf-8") as file:
        file.write(
            "".join(stacks) or "No stacks: this task is not Python, or has no fault handler.\n"
        )


def _has_hook(pid: int) -> bool:
    # A container's runtime also catches every signal, and would forward this one and kill a shell.
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python"):
            return procfs.has_signal(pid, "SigCgt", _TO_FAULT_HANDLER) or bool(_hook_thread(pid))
    return False


def _hook_thread(pid: int) -> int | None:
    """Find the hook's thread by its mask: it blocks all but the one signal that it waits for."""
    for thread in procfs.threads(pid):
        mask = int(procfs.field(pid, f"task/{thread}/status", "SigBlk"), 16)
        signals = (_TO_FAULT_HANDLER, _TO_THREAD, _TO_THREAD + 1)
        if [mask >> (number - 1) & 1 for number in signals] == [1, 0, 1]:
            return int(thread)
    return None


def _ask_thread(pid: int, scratch: str) -> str:
    """Signal the hook's thread, and return the file that it will write, if there is a thread."""
    thread, tgkill = _hook_thread(pid), _TGKILL.get(os.uname().machine)
    if not (thread and tgkill):
        return ""
    file = os.path.join(scratch, f"stacks-{pid}")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(file)  # It may be a late answer to an earlier question.
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (tgkill, pid, thread, _TO_THREAD)))
    return file


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _ask_fault_handler(process: Stat, output: Output, *, may_abort: bool = False) -> str:
    """Return what the fault handler prints. It needs neither the interpreter's lock nor a thread.

    SIGABRT reaches it in a process without the hook too, but ends that process.
    """
    if not (may_abort or _is_safe_to_signal(process)):
        return ""
    printed = bytearray()
    output.listeners.append(printed.extend)
    if may_abort:
        with contextlib.suppress(OSError, AttributeError):  # Some of conda's Pythons lack this.
            resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        procfs.send(process.id, signal.SIGABRT)
        procfs.send(process.id, signal.SIGCONT)
        _wait_for_answer(lambda: not procfs.find(process.id))
    else:
        procfs.send(process.id, _TO_FAULT_HANDLER)
        _wait_for_answer(lambda: b"most recent call first" in printed)
        time.sleep(0.1)  # It writes word by word, and does not mark the end.
    _wait_for_answer(output.is_drained)
    output.listeners.remove(printed.extend)
    return printed.decode(errors="replace")


def _is_safe_to_signal(process: Stat) -> bool:
    """Tell whether the fault handler would get our signal, and no code of the trainer's."""
    pid = process.pid
    # The hook installs no handler for this one, so the trainer must be catching every signal.
    catches_all = procfs.has_signal(pid, "SigCgt", _TO_THREAD)
    return (
        process.state not in "Tt"
        and procfs.has_signal(pid, "SigCgt", _TO_FAULT_HANDLER)
        and not (catches_all or procfs.has_signal(pid, "SigBlk", _TO_FAULT_HANDLER))
    )


def _wait_for_answer(condition: Callable[[], bool]) -> None:
    wait_until(condition, _ANSWER_SECONDS, every=0.01)
