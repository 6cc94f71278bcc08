"""One command to a running, supervised training cluster on Slurm.

The names below and `psboot.client` are public; all other modules are internal.
"""

import importlib

from psboot.base.version import VERSION

TYPE_CHECKING = False  # Importing `typing` would slow every trainer that imports the client.
if TYPE_CHECKING:
    from psboot.api import Run, dry_run, list_runs, open_run, submit
    from psboot.base.errors import Refused, Unreachable
    from psboot.executor.executor import Executor
    from psboot.launcher.control.run_status import JobStatus, Status, TaskStatus, TrialStatus
    from psboot.launcher.submitting.dry_run import DryRun
    from psboot.protocol.events import Failure

__version__ = VERSION
__all__ = [
    "DryRun",
    "Executor",
    "Failure",
    "JobStatus",
    "Refused",
    "Run",
    "Status",
    "TaskStatus",
    "TrialStatus",
    "Unreachable",
    "dry_run",
    "list_runs",
    "open_run",
    "submit",
]
_DEFINING_MODULES = (
    "base.errors",
    "protocol.events",
    "launcher.control.run_status",
    "api",
    "executor.executor",
)


def __getattr__(name: str) -> object:
    """Import on first use, so that `psboot.client` needs only the standard library."""
    for module in _DEFINING_MODULES if name in __all__ else ():
        if value := getattr(importlib.import_module(f"psboot.{module}"), name, None):
            return value
    raise AttributeError(f"module 'psboot' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
