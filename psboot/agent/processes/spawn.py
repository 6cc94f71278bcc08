"""Starting a process without fork, which is unsafe beside gRPC's threads."""

import contextlib
import errno
import functools
import os
import shutil
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from psboot.hardware.affinity import bind_this_thread
from psboot.plan.binding import Binding

_RESETTABLE: set[int] = set(map(int, signal.valid_signals())) - {signal.SIGKILL, signal.SIGSTOP}


def spawn(
    argv: Sequence[str],
    env: Mapping[str, str],
    descriptors: Mapping[int, int],
    binding: Binding | None = None,
    shield: Collection[int] = (),
) -> int:
    """Start a process in a new session. The calling thread stays bound to the CPUs of `binding`.

    The process inherits the agent's ignoring of the signals in `shield`, so it survives when Slurm
    sends one to every process. A shielded TERM is also blocked, because installing a handler undoes
    the ignoring, and a shell undoes the blocking.
    """
    if binding:
        bind_this_thread(binding.cpus, binding.memory_node)
    blocked, defaults = {signal.SIGTERM}.intersection(shield), _RESETTABLE.difference(shield)
    actions: list[tuple[int | str, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in descriptors.items()]
    start = functools.partial(
        os.posix_spawnp, file_actions=actions, setsigmask=blocked, setsigdef=defaults
    )
    # posix_spawnp would search the agent's PATH, which --setup and --env have not changed.
    program = argv[0] if "/" in argv[0] else shutil.which(argv[0], path=env.get("PATH", os.defpath))
    if program is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
    try:
        return start(program, list(argv), env, setsid=True)
    except NotImplementedError:  # A Python built against an old C library, as conda's are.
        return _through_setsid(start, argv, env)


def _through_setsid(start: Callable[..., int], argv: Sequence[str], env: Mapping[str, str]) -> int:
    if not shutil.which(argv[0], path=env.get("PATH", os.defpath)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
    pid = start(shutil.which("setsid", path=os.defpath) or "setsid", ["setsid", *argv], env)
    # Until it has its session, a signal to its group would miss it.
    with contextlib.suppress(ProcessLookupError):
        while os.getsid(pid) != pid:
            time.sleep(0.001)
    return pid
