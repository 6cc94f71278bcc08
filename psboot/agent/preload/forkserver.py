"""The process that imports the `--preload` modules and forks tasks.

It runs in the trainer's interpreter, so it uses the standard library alone.
"""

import gc
import importlib
import json
import os
import re
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from psboot.agent.preload import forked_task
from psboot.agent.preload.automatic import AUTO, early_imports, libraries_unfit_for_gpus
from psboot.agent.preload.environment_reads import recording_reads, renew_ranks
from psboot.agent.preload.fork_safety import ForkSafety, try_fork
from psboot.agent.preload.freshness import Freshness
from psboot.agent.preload.server_plan import IMPORTS_BEGIN, ServerPlan
from psboot.base.script_imports import ScriptImports
from psboot.base.signals import USER_SIGNALS

_AGENT_DESCRIPTOR = 3


class _UnsafeError(Exception):
    """Tasks cannot be forked. If `module` is to blame, they may be without it."""

    def __init__(self, problem: str, module: str = "") -> None:
        super().__init__(problem)
        self.module = module


def main() -> None:
    del sys.path[0]  # This entry was only needed to import psboot.
    plan, first_env = ServerPlan(*json.loads(sys.argv[1])), dict(os.environ)
    # Slurm may signal every process, but the fork server must last as long as its agent.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, *USER_SIGNALS})
    agent = socket.socket(fileno=_AGENT_DESCRIPTOR)
    agent.set_inheritable(False)
    forked_task.extend_import_path(plan.kind, plan.target)
    sys.argv[:] = [plan.target]
    freshness = Freshness()
    try:
        guessed, reads = _import_all(plan, freshness)
    except _UnsafeError as error:
        if error.module:
            _start_again(plan, error, first_env)
        _answer(agent, problem=str(error))
        os._exit(0)
    _answer(agent, guessed=guessed, reads=sorted(reads))
    # Collections in a task would otherwise copy every imported object's page.
    gc.freeze()
    request, out = _serve(agent, freshness)
    # The task answers by itself, so that the agent hears of each one that runs, and of no other.
    try:
        forked_task.become_task(request, first_env)
        _answer(agent, pid=os.getpid())
    except Exception as error:  # noqa: BLE001 - the task then starts the plain way
        _answer(agent, problem=f"a forked task raised {type(error).__name__}: {error}")
        os._exit(1)
    agent.close()
    forked_task.run_task(request, out)


def _import_all(plan: ServerPlan, freshness: Freshness) -> tuple[list[str], set[str]]:
    """Return the modules that `auto` has imported, and the variables that those have read."""
    named, safety = [name for name in plan.modules if name != AUTO], ForkSafety()
    guessed, set_by_script = _guess(plan, freshness) if AUTO in plan.modules else ([], set[str]())
    if not (named or guessed):
        raise _UnsafeError("the script does not begin with imports that psboot knows to be safe")
    print(IMPORTS_BEGIN, *named, *guessed, flush=True)
    # Imports leave almost no garbage, and looking for it takes a tenth of their time.
    gc.disable()
    for module in named:
        if problem := _import(module, importlib.import_module) or safety.why_fork_would_fail():
            raise _UnsafeError(f"importing {module} {problem}")
    with recording_reads() as reads:
        for module in guessed:
            problem = _import(module, _import_as_script) or safety.why_fork_would_fail()
            own = [
                name for name in reads if re.fullmatch(plan.varying, name) or name in set_by_script
            ]
            problem = problem or (f"read {own[0]}, which differs in a task" if own else None)
            if problem := problem or safety.shared_file():
                raise _UnsafeError(f"importing {module} {problem}", module)
    gc.enable()
    sys.stdout.flush()
    sys.stderr.flush()
    if guessed:
        freshness.add_installed_modules()
        if problem := try_fork(plan.one_card) or safety.lost_thread():
            raise _UnsafeError(problem, guessed[0] if named else "")
    return guessed, reads


def _guess(plan: ServerPlan, freshness: Freshness) -> tuple[list[str], set[str]]:
    """Return the modules for `auto`, and the variables that the script sets before it uses them."""
    if _is_shadowed(sys.path[0]):
        return [], set()
    if path := _users_startup_file():
        print(f"psboot: no library is preloaded, since each task must run {path}", flush=True)
        return [], set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The task prints its own syntax warnings.
        script = ScriptImports(plan.scanned[0], plan.scanned[1])
    unsafe = [*plan.unsafe, *(libraries_unfit_for_gpus() if plan.one_card else ())]
    modules = early_imports(script, unsafe)
    if plan.scanned != [plan.kind, plan.target]:  # An Executor's workers import what its calls use.
        is_used = script.is_untouched and any(
            m.split(".")[0] in script.used_in_functions for m in modules
        )
        modules = modules if is_used else []
    freshness.add([*script.files, *plan.watched_files] if modules else ())
    return modules, script.variables


def _is_shadowed(folder: str) -> bool:
    """Tell whether the user has a module that this process has got from the standard library."""
    loaded = sys.modules.keys() & sys.stdlib_module_names
    return any(
        name.removesuffix(".py") in loaded and name.endswith(".py")
        for name in os.listdir(folder or ".")
    )


def _users_startup_file() -> str | None:
    """Return the user's sitecustomize or usercustomize, which a forked task would not run again."""
    for name in ("sitecustomize", "usercustomize"):
        module = sys.modules.get(name)
        path: str | None = getattr(module, "__file__", None)
        # Debian has one in the standard library's folder, which only reports crashes.
        is_pythons = os.path.dirname(path or os.__file__) == os.path.dirname(os.__file__)
        if not (is_pythons or module is sys.modules.get("_psboot_hook")):
            return path
    return None


def _import(module: str, how: Callable[[str], object]) -> str | None:
    try:
        how(module)
        renew_ranks()  # Each task will, so it must work with this release.
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the task will meet it again
        return f"raised {type(error).__name__}: {error}"
    return None


def _import_as_script(name: str) -> None:
    """Import a module, or a name from a module, which may import more when it is asked for."""
    parent, _, last = name.rpartition(".")
    __import__(parent or last, fromlist=[last] if parent else [])


def _start_again(plan: ServerPlan, error: _UnsafeError, env: dict[str, str]) -> NoReturn:
    """Become a new fork server, which stops before the module that was unsafe."""
    print(f"psboot: preloading starts again, since {error}", flush=True)
    os.set_inheritable(_AGENT_DESCRIPTOR, True)  # noqa: FBT003
    plan = plan._replace(unsafe=[*plan.unsafe, error.module])
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:-1], json.dumps(plan)], env)  # noqa: S606


def _answer(agent: socket.socket, **fields: object) -> None:
    agent.sendall(json.dumps(fields).encode() + b"\n")


def _serve(agent: socket.socket, freshness: Freshness) -> tuple[dict[str, Any], int]:
    """Fork on request. Returns only in a task, with its request and its output descriptor."""
    while True:
        _, descriptors, _, _ = socket.recv_fds(agent, 1, 1)
        if not descriptors:
            os._exit(0)
        with agent.makefile("rb") as reader:
            request = json.loads(reader.readline())
        if freshness.is_stale():
            _answer(agent, is_stale=True)
            os._exit(0)
        if _fork_orphan():
            return request, descriptors[0]
        os.close(descriptors[0])


def _fork_orphan() -> bool:
    """Fork twice, so that the agent adopts the task and reaps it. Returns True in the task."""
    server_end, task_end = socket.socketpair()
    with server_end, task_end:
        if middle := os.fork():
            if os.waitpid(middle, 0)[1]:
                os._exit(1)
            return False
        server_end.close()
        try:
            if os.fork():
                os._exit(0)
        except OSError:
            os._exit(1)
        os.setsid()
        task_end.recv(1)  # Ends when the server has reaped the middle process.
        return True
