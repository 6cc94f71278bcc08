"""Sending a signal to the trainer itself, rather than to its wrappers or its children."""

import asyncio
import os
import re
import signal
from collections.abc import Coroutine, Sequence

from psboot.agent.processes.task_processes import TaskProcesses
from psboot.base import procfs
from psboot.base.procfs import Stat
from psboot.base.threads import first_of, in_background, in_thread

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"})
# These programs pass signals on badly, or carry the trainer's output and must outlive it.
_WRAPPERS = frozenset(
    {"uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "pipenv", "hatch"}
    | {"time", "timeout", "flock", "xargs", "make"}
    # A container's runtime, and the processes that serve its files.
    | {"apptainer", "singularity", "starter", "starter-suid", "appinit", "sinit"}
    | {"squashfuse", "squashfuse_ll", "fuse-overlayfs", "fuse2fs"}
)
# PyTorch's loaders catch TERM only to die of it.
_LOADER = b"pt_data_worker\n"
# How long the other processes, such as a `tee`, get to exit by themselves after the trainers.
_FLUSH_SECONDS = 1


def pass_on(task: TaskProcesses, number: int) -> bool:
    """Signal the trainers, or else the shells with a trap. Tell whether there were any. Blocks."""
    members = task.members()
    targets = _topmost(_handlers(members, number), members) or [
        shell for shell in _shells(members) if _handles(shell, number) and not _traps_exit(shell)
    ]
    _send(targets, number)
    return bool(targets)


def is_handled(task: TaskProcesses, number: int) -> bool:
    """Tell whether a trainer has a handler for a signal. Blocks."""
    return bool(_handlers(task.members(), number))


async def ask_to_stop(
    task: TaskProcesses, number: int, grace: float, leader_exit: "asyncio.Future[int]"
) -> None:
    """Signal the trainers, and the other processes after them. Returns when the session is empty.

    The shells above a trainer are signalled at once, so that they run their traps and start no
    further command. If no process has a handler, none can be saving, and all are signalled at once.
    """
    members = await in_thread(task.members)
    handlers = _handlers(members, number)
    trainers = _topmost(handlers, members)
    shells = _shells(_ancestors(trainers, members))
    # Pause the shells with an EXIT trap, which would clean up, or copy the checkpoint, before the
    # trainer has saved it.
    held = list(filter(_traps_exit, shells))
    signalled = (
        [process for process in (*trainers, *shells) if process not in held]
        if trainers
        else members
    )
    _send(held, signal.SIGSTOP)
    _send(signalled, number)
    _send([process for process in members if process not in held], signal.SIGCONT)
    if not await _within(grace / 2, _gone(trainers, leader_exit)):
        # A trainer may be waiting for child ranks to which it has not passed the signal on.
        _send([process for process in handlers if process not in signalled], number)
        signalled = [*signalled, *handlers]
        await _gone(trainers, leader_exit)
    _send(held, number)
    _send(held, signal.SIGCONT)
    if not await _within(_FLUSH_SECONDS, _session_emptied(task, members, leader_exit)):
        _send([process for process in members if process not in (*signalled, *held)], number)
        await _session_emptied(task, members, leader_exit)


def _send(processes: Sequence[Stat], number: int) -> None:
    for process in processes:
        if not procfs.is_resource_tracker(process.pid):  # It ends by itself, after the others.
            procfs.send(process.id, number)


async def _within(seconds: float, work: Coroutine[object, object, None]) -> bool:
    """Tell whether the work ended in time. Otherwise it is cancelled."""
    working = in_background(work)
    try:
        return await first_of(working, timeout=seconds)
    finally:
        working.cancel()


async def _session_emptied(
    task: TaskProcesses, members: Sequence[Stat], leader_exit: "asyncio.Future[int]"
) -> None:
    while left := [member for member in members if member.session == task.leader.pid]:
        await _gone(left, leader_exit)
        members = await in_thread(task.members)


async def _gone(processes: Sequence[Stat], leader_exit: "asyncio.Future[int]") -> None:
    """Wait for processes to exit. Only the leader is the agent's child, so the rest are polled."""
    pause = 0.002
    for process in processes:
        while procfs.find(process.id):
            if leader_exit.done():
                await asyncio.sleep(pause)
            else:
                await asyncio.wait([leader_exit], timeout=10 * pause)
            pause = min(2 * pause, 0.02)


def _handlers(members: Sequence[Stat], number: int) -> list[Stat]:
    """Return the processes that may save on this signal."""
    return [
        member
        for member in members
        if _handles(member, number)
        and _program(member) not in _SHELLS | _WRAPPERS
        and procfs.read(member.pid, "comm") != _LOADER
    ]


def _topmost(handlers: Sequence[Stat], members: Sequence[Stat]) -> list[Stat]:
    pids = {handler.pid for handler in handlers}
    below = procfs.family(lambda process: process.parent in pids, among=members)
    return [handler for handler in handlers if handler not in below]


def _ancestors(trainers: Sequence[Stat], members: Sequence[Stat]) -> list[Stat]:
    parents, ancestors = {trainer.parent for trainer in trainers}, []
    for member in reversed(members):
        if member.pid in parents:
            parents.add(member.parent)
            ancestors.append(member)
    return ancestors


def _traps_exit(shell: Stat) -> bool:
    """For an EXIT trap, bash catches every fatal signal, only to run the trap and die."""
    return procfs.has_signal(shell.pid, "SigCgt", signal.SIGVTALRM)


def _shells(members: Sequence[Stat]) -> list[Stat]:
    return [member for member in members if _program(member) in _SHELLS]


def _handles(process: Stat, number: int) -> bool:
    return any(procfs.has_signal(process.pid, mask, number) for mask in ("SigCgt", "SigBlk"))


def _program(process: Stat) -> str:
    """Return the program's name, which for Python is that of its script or module."""
    words = procfs.arguments(process.pid)
    if runtime := re.match(r"(Apptainer|Singularity) runtime parent", words[0]):
        return runtime[1].lower()
    first, *rest = map(os.path.basename, words)
    if re.fullmatch(r"python[0-9.]*", first):
        return next((word for word in rest if not word.startswith("-")), first)
    return first.removeprefix("-")
