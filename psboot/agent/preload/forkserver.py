"""The process that imports the `--preload` modules and forks tasks.

It runs in the trainer's interpreter, so it uses the standard library alone.
"""

import contextlib
import gc
import importlib
import json
import os
import re
import signal
import socket
import sys
import threading
from typing import Any

from psboot.agent.preload import forked_task
from psboot.agent.preload.automatic import AUTO, heavy_libraries
from psboot.base import cuda_driver
from psboot.base.script_imports import ScriptImports
from psboot.base.signals import USER_SIGNALS

_AGENT_DESCRIPTOR = 3
# A process has one of these open once it has started CUDA or ROCm.
_GPU_DEVICE = r"/(nvidia(\d+|ctl|-uvm)|kfd)$"


def main() -> None:
    del sys.path[0]  # This entry was only needed to import psboot.
    kind, target, *modules = sys.argv[1:]
    # Slurm may signal every process, but the fork server must last as long as its agent.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, *USER_SIGNALS})
    agent = socket.socket(fileno=_AGENT_DESCRIPTOR)
    agent.set_inheritable(False)
    first_env = dict(os.environ)
    forked_task.extend_import_path(kind, target)
    sys.argv[:] = [target]
    guessed = heavy_libraries(ScriptImports(kind, target)) if AUTO in modules else []
    problem = _import([name for name in modules if name != AUTO], guessed) or _why_fork_is_unsafe()
    imported = [name for name in guessed if name in sys.modules]
    if modules == [AUTO] and not (imported or problem):
        problem = (
            "the script imports no library that psboot knows, before it changes its environment"
        )
    _answer(agent, problem=problem, guessed=", ".join(imported))
    if problem:
        os._exit(0)
    # Collections in a task would otherwise copy every imported object's page.
    gc.freeze()
    request, out = _serve(agent)
    agent.close()
    forked_task.become_task(request, out, first_env)


def _import(modules: list[str], guessed: list[str]) -> str | None:
    # Imports leave almost no garbage, and looking for it takes a tenth of their time.
    gc.disable()
    for module in (*modules, *guessed):
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the task will meet it again
            if module in modules or not isinstance(error, ModuleNotFoundError):
                return f"importing {module} raised {type(error).__name__}: {error}"
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    return None


def _answer(agent: socket.socket, **fields: object) -> None:
    agent.sendall(json.dumps(fields).encode() + b"\n")


def _serve(agent: socket.socket) -> tuple[dict[str, Any], int]:
    """Fork on request. Returns only in a task, with its request and its output descriptor."""
    while True:
        _, descriptors, _, _ = socket.recv_fds(agent, 1, 1)
        if not descriptors:
            os._exit(0)
        with agent.makefile("rb") as reader:
            request = json.loads(reader.readline())
        pid = _fork_orphan()
        if pid == 0:
            return request, descriptors[0]
        os.close(descriptors[0])
        _answer(agent, pid=pid)


def _fork_orphan() -> int:
    """Fork twice, so that the agent adopts the task and reaps it like any other."""
    server_end, task_end = socket.socketpair()
    with server_end, task_end:
        if middle := os.fork():
            task_end.close()
            pid = int(server_end.recv(32))
            os.waitpid(middle, 0)
            return pid
        server_end.close()
        if os.fork():
            os._exit(0)
        os.setsid()
        task_end.sendall(str(os.getpid()).encode())
        task_end.recv(1)  # Ends when the server has reaped the middle process.
        return 0


def _why_fork_is_unsafe() -> str | None:
    if cuda_driver.is_initialised() or _device_open() or _torch_initialised():
        return "importing the modules initialised CUDA or ROCm, which does not survive a fork"
    if threading.active_count() > 1:
        return "importing the modules started a Python thread, which does not survive a fork"
    return None


def _device_open() -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if re.search(_GPU_DEVICE, os.readlink(f"/proc/self/fd/{descriptor}")):
                return True
    return False


def _torch_initialised() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())
