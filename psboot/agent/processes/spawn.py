"""Starting a process without fork, which is unsafe beside gRPC's threads."""

import contextlib
import errno
import functools
import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence

from psboot.agent.hardware.affinity import bind_this_thread
from psboot.base.signals import USER_SIGNALS
from psboot.plan.binding import Binding

_RESETTABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def spawn(
    argv: Sequence[str],
    env: Mapping[str, str],
    descriptors: Mapping[int, int],
    binding: Binding | None = None,
    *,
    shielded: bool = False,
) -> int:
    """Start a process in a session of its own. Call it in a thread that may stay bound.

    A shielded process has TERM blocked and ignored (as the agent has), so that it lives on when
    Slurm signals every process: a handler would undo the one, and a shell the other. It ignores
    USR1 and USR2 unless it has a handler for them.
    """
    if binding:
        bind_this_thread(binding.cpus, binding.memory_node)
    shield = {signal.SIGTERM} if shielded else set()
    defaults = _RESETTABLE - shield - (USER_SIGNALS if shielded else set())
    actions: list[tuple[int | str, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in descriptors.items()]
    start = functools.partial(
        os.posix_spawnp, file_actions=actions, setsigmask=shield, setsigdef=defaults
    )
    try:
        return start(argv[0], list(argv), env, setsid=True)
    except NotImplementedError:  # A Python built against an old C library, as conda's are.
        return _through_setsid(start, argv, env)


def _through_setsid(start: Callable[..., int], argv: Sequence[str], env: Mapping[str, str]) -> int:
    if not shutil.which(argv[0]):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
    pid = start(shutil.which("setsid", path=os.defpath) or "setsid", ["setsid", *argv], env)
    # Until it has its session, a signal to its group would miss it.
    with contextlib.suppress(ProcessLookupError):
        while os.getsid(pid) != pid:
            time.sleep(0.001)
    return pid
