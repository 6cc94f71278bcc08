"""Getting a signal to the trainer: past its wrappers, and while its children live."""

import asyncio
import os
import re
import signal
from collections.abc import Iterator, Sequence

from psboot.agent.processes.task_processes import TaskProcesses
from psboot.base import procfs
from psboot.base.procfs import Stat
from psboot.base.threads import in_background, in_thread

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"})
# These catch signals only to pass them on badly, or hold the trainer's output and must outlive it.
_WRAPPERS = frozenset(
    {"uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "pipenv", "hatch"}
    | {"time", "timeout", "flock", "xargs", "make"}
)
# PyTorch's loaders catch TERM only to die of it.
_LOADER = b"pt_data_worker\n"
# What the rest, such as a `tee`, get to end by themselves after the trainers.
_FLUSH_SECONDS = 1


def pass_on(task: TaskProcesses, number: int) -> bool:
    """Signal the trainers and the shells that have a handler. Returns whether any has. Blocks."""
    members = task.members()
    trainers = list(_topmost_handlers(members, number))
    found = trainers + [shell for shell in _shells(members, trainers) if _handles(shell, number)]
    for process in found:
        procfs.send(process.id, number)
    return bool(found)


async def ask_to_stop(task: TaskProcesses, number: int) -> None:
    """Signal the trainers, and the rest once those are gone. Returns when the session is empty.

    Shells are told at once, so that they run their traps and start no further command. Where no
    process has a handler, nobody can be saving, and all are told at once.
    """
    members = await in_thread(task.members)
    trainers = list(_topmost_handlers(members, number))
    first = [*trainers, *_shells(members, trainers)] if trainers else members
    for process in first:
        procfs.send(process.id, number)
    for process in members:
        procfs.send(process.id, signal.SIGCONT)
    await _gone(trainers)
    emptied = in_background(_session_emptied(task))
    try:
        await asyncio.wait([emptied], timeout=_FLUSH_SECONDS)
        for process in members:
            if process not in first:
                procfs.send(process.id, number)
        await emptied
    finally:
        emptied.cancel()


async def _session_emptied(task: TaskProcesses) -> None:
    while left := [m for m in await in_thread(task.members) if m.session == task.leader.pid]:
        await _gone(left)


async def _gone(processes: Sequence[Stat]) -> None:
    pause = 0.001
    for process in processes:
        while procfs.find(process.id):
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.05)


def _topmost_handlers(members: Sequence[Stat], number: int) -> Iterator[Stat]:
    def is_trainer(process: Stat) -> bool:
        is_helper = _program(process) in _SHELLS | _WRAPPERS
        is_loader = procfs.read(process.pid, "comm") == _LOADER
        return _handles(process, number) and not is_helper and not is_loader

    handlers = {member.pid for member in members if is_trainer(member)}
    below = procfs.family(lambda found: found.parent in handlers, among=members)
    return (member for member in members if member.pid in handlers and member not in below)


def _shells(members: Sequence[Stat], trainers: Sequence[Stat]) -> list[Stat]:
    """Return the shells, less those that a trainer started itself."""
    theirs = procfs.family(lambda found: found in trainers, among=members)
    return [member for member in members if _program(member) in _SHELLS and member not in theirs]


def _handles(process: Stat, number: int) -> bool:
    return any(procfs.has_signal(process.pid, mask, number) for mask in ("SigCgt", "SigBlk"))


def _program(process: Stat) -> str:
    """Return the program's name, which for Python is that of its script or module."""
    first, *rest = (os.path.basename(word) for word in procfs.arguments(process.pid))
    if re.fullmatch(r"python[0-9.]*", first):
        return next((word for word in rest if not word.startswith("-")), first)
    return first.removeprefix("-")
