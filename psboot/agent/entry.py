"""`--role node`: the agent's process, from its signal mask to its exit."""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from psboot.base.errors import Refused
from psboot.base.signals import STOP_SIGNALS, USER_SIGNALS

if TYPE_CHECKING:
    from psboot.agent.agent_config import AgentConfig

_M_ARENA_MAX = -8
# The standard library works without these modules, which would cost every node time and memory.
# asyncio would load OpenSSL, although gRPC brings its own TLS.
_UNNEEDED = ("ssl", "bz2", "lzma", "_uuid")


def run_node(run_dir: str, submission: str) -> NoReturn:
    # Block these signals before any thread exists, so that one thread can wait for them. Some are
    # also ignored, for shielded tasks to inherit; a blocked signal still arrives. Slurm sends TSTP
    # two seconds before it suspends a job, and stopping that early would look like silence.
    blocked = {*STOP_SIGNALS, *USER_SIGNALS, signal.SIGCHLD, signal.SIGTSTP}
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    for number in (signal.SIGTERM, *USER_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    gc.disable()  # Until the imports are done.
    for name in _UNNEEDED:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # The agent's threads seldom run at once, so glibc need not give each its own heap.
    _call_glibc("mallopt", _M_ARENA_MAX, 1)
    from psboot.agent.agent_config import read_agent_config
    from psboot.backends.identity import identify

    try:
        identity = identify(os.environ)
    except Refused as error:
        print(f"psboot: {error}", file=sys.stderr)
        sys.exit(2)
    os.write(2, identity.line("hello"))
    environ = dict(os.environ)  # The tasks get this copy, without the gRPC variables.
    # gRPC reads these at import. Set them before any thread exists: setenv can crash its getenv.
    os.environ.update(
        GRPC_ENABLE_FORK_SUPPORT="0", GRPC_VERBOSITY="NONE", GRPC_DNS_RESOLVER="native"
    )
    try:
        config = read_agent_config(run_dir, submission, identity, environ)
        os.chdir(config.settings.work_dir)
    except (OSError, Refused) as error:
        sys.exit(f"psboot: {identity.name}: {error}")

    # Slurm brings along the login node's soft limit, often 1,024, and NCCL needs more.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    from psboot.agent.lifecycle import run_and_exit

    gc.freeze()
    gc.enable()
    _call_glibc("malloc_trim", 0)
    live, errors = _take_over_streams(config)
    run_and_exit(config, live, errors)


def _call_glibc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError):  # The C library is not glibc.
        getattr(ctypes.CDLL(None), function)(*arguments)


def _take_over_streams(config: "AgentConfig") -> tuple[int, int]:
    """Redirect the agent's output to the node's logs. Returns the original stdout and stderr."""
    live, errors = os.dup(1), os.dup(2)
    if config.identity.rank:  # Instructions that nobody reads would in the end block srun.
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
    for descriptor, stream in ((1, "out"), (2, "err")):
        try:
            log = os.open(config.log(stream), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError:
            log = os.open(os.devnull, os.O_WRONLY)
        os.dup2(log, descriptor)
        os.close(log)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True, errors="replace")  # type: ignore[union-attr]
    return live, errors
