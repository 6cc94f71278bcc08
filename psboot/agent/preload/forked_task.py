"""Makes a forked process look like a newly started interpreter, and runs the task in it."""

import importlib
import importlib.machinery
import os
import runpy
import signal
import sys
import threading
import time
from typing import Any

from psboot.agent.preload.environment_reads import renew_ranks
from psboot.agent.preload.process_title import show_as
from psboot.agent.preload.torch_store import await_store
from psboot.base.signals import USER_SIGNALS
from psboot.hardware.affinity import bind_this_thread


def extend_import_path(kind: str, target: str) -> None:
    """Add the folder that Python would add when it starts with this script, module or code."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return
    folder = {"-c": "", "-m": os.getcwd()}.get(kind, os.path.dirname(os.path.realpath(target)))
    # An Executor's worker puts it last, as psboot's own `main` does.
    sys.path.insert(len(sys.path) if (kind, target) == ("-m", "psboot") else 0, folder)


def become_task(request: dict[str, Any], first_env: dict[str, str]) -> None:
    """Take on the task's variables, CPUs, arguments and seeds."""
    show_as(request["argv"], request["env"])
    # Apply only the differences, so that the variables that the imports have set are kept.
    os.environ.update({k: v for k, v in request["env"].items() if first_env.get(k) != v})
    for name in first_env.keys() - request["env"].keys():
        os.environ.pop(name, None)
    bind_this_thread(request["cpus"], request["memory_node"])
    _reseed()
    renew_ranks()
    _renew_identity()
    if hook := sys.modules.get("_psboot_hook"):
        hook.start_thread()
    importlib.invalidate_caches()
    kind, target = request["kind"], request["target"]
    sys.argv[:] = [target if kind == "script" else kind, *request["arguments"]]
    sys.orig_argv = request["argv"]
    if kind == "script" and "{psboot." in sys.path[0]:
        del sys.path[0]
        extend_import_path(kind, target)


def run_task(request: dict[str, Any], out: int) -> None:
    os.dup2(out, 1)
    os.dup2(out, 2)
    os.close(out)
    os.write(1, os.fsencode(request["printed"]))  # A new process would print this as it imports.
    for number in request["shield"]:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGTERM not in request["shield"]:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.pthread_sigmask(signal.SIG_UNBLOCK, USER_SIGNALS)
    if "torch" in sys.modules:
        await_store(os.environ)
    _run_as_main(request["kind"], request["target"])


def _reseed() -> None:
    """Give each task its own random state. Python's `random` does that by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _renew_identity() -> None:
    """Set what the standard library has noted about the process that imported it."""
    vars(threading.main_thread())["_native_id"] = threading.get_native_id()
    if logging := sys.modules.get("logging"):
        is_nanoseconds = isinstance(vars(logging)["_startTime"], int)
        vars(logging)["_startTime"] = time.time_ns() if is_nanoseconds else time.time()


def _run_as_main(kind: str, target: str) -> None:
    namespace = vars(sys.modules["__main__"])
    namespace.pop("sys", None)
    try:
        if kind == "-m":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # noqa: SLF001 - what -m calls
        elif kind == "-c":
            exec(compile(target, "<string>", "exec"), namespace)  # noqa: S102
        else:
            path = os.path.join(os.getcwd(), target)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec"), namespace)  # noqa: S102
    except SystemExit:
        raise
    except BaseException as error:
        own_frame, hook = error.__traceback__, sys.excepthook
        trace = own_frame.tb_next if own_frame else None

        def print_without_own_frames(kind: Any, value: BaseException, _trace: object) -> None:
            sys.excepthook = hook
            hook(kind, value.with_traceback(trace), trace)

        sys.excepthook = print_without_own_frames
        raise
