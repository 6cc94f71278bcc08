"""Makes a forked process look like a newly started interpreter, and runs the task in it."""

import ctypes
import importlib
import importlib.machinery
import os
import runpy
import signal
import sys
from typing import Any

from psboot.agent.preload.torch_store import await_store
from psboot.base.procfs import MARKER
from psboot.base.signals import USER_SIGNALS
from psboot.hardware.affinity import bind_this_thread


def extend_import_path(kind: str, target: str) -> None:
    """Add the folder that Python would add when it starts with this script, module or code."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return
    folder = {"-c": "", "-m": os.getcwd()}.get(kind, os.path.dirname(os.path.realpath(target)))
    # An Executor's worker puts it last, as psboot's own `main` does.
    sys.path.insert(len(sys.path) if (kind, target) == ("-m", "psboot") else 0, folder)


def become_task(request: dict[str, Any], out: int, first_env: dict[str, str]) -> None:
    os.dup2(out, 1)
    os.dup2(out, 2)
    os.close(out)
    _rewrite_marker(request["env"][MARKER])
    # Apply only the differences, so that the variables that the imports have set are kept.
    os.environ.update({k: v for k, v in request["env"].items() if first_env.get(k) != v})
    for name in first_env.keys() - request["env"].keys():
        os.environ.pop(name, None)
    bind_this_thread(request["cpus"], request["memory_node"])
    _reseed()
    if hook := sys.modules.get("_psboot_hook"):
        hook.start_thread()
    importlib.invalidate_caches()
    kind, target = request["kind"], request["target"]
    sys.argv[:] = [target if kind == "script" else kind, *request["arguments"]]
    sys.orig_argv = request["argv"]
    if kind == "script" and "{psboot." in sys.path[0]:
        del sys.path[0]
        extend_import_path(kind, target)
    for number in request["shield"]:
        signal.signal(number, signal.SIG_IGN)
    if signal.SIGTERM not in request["shield"]:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.pthread_sigmask(signal.SIG_UNBLOCK, USER_SIGNALS)
    if "torch" in sys.modules:
        await_store(os.environ)
    _run_as_main(kind, target)


def _rewrite_marker(marker: str) -> None:
    """Overwrite the preloader's marker in the initial environment, which is what /proc shows."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if (place := getenv(MARKER.encode())) and len(ctypes.string_at(place)) >= len(marker):
        ctypes.memmove(place, marker.encode(), len(marker))


def _reseed() -> None:
    """Give each task its own random state. Python's `random` does that by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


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
    except Exception as error:  # noqa: BLE001 - printed as Python would, without our frames
        own_frame = error.__traceback__
        error.__traceback__ = own_frame.tb_next if own_frame else None
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
