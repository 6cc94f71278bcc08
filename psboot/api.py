"""The Python API. Import these names from `psboot`."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

from psboot.launcher import api_calls
from psboot.launcher.control.run_status import Status
from psboot.launcher.submitting.dry_run import DryRun
from psboot.spec.options import options_of
from psboot.spec.run_options import Options

_PathLike = str | os.PathLike[str]


class Run:
    """A handle on a run folder. Its methods act on the run's latest submission."""

    def __init__(self, path: str) -> None:
        self._path = path

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def path(self) -> str:
        """The run folder."""
        return self._path

    def status(self) -> Status:
        return api_calls.status(self.path)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the run to end in any state. After `timeout` seconds, raise TimeoutError."""
        return api_calls.wait(self.path, timeout)

    def logs(self, task: str | int | None = None, tail: int | None = None) -> str:
        """Return what a task has printed so far, or its last lines. The default is the chief."""
        return api_calls.logs(self.path, None if task is None else str(task), tail)

    def cancel(self) -> Status:
        """Stop the run cleanly, and wait for it to end. Raises Unreachable."""
        return api_calls.cancel(self.path)

    def resume(
        self,
        *,
        from_checkpoint: _PathLike = "",
        command: Iterable[object] | None = None,
        **flags: Any,
    ) -> "Run":
        """Go on with the run, with its own flags and command but for those given. Raises Refused."""
        return Run(api_calls.resume(flags, command, self.path, os.fspath(from_checkpoint)))

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"psboot.Run({self.path!r})"


def submit(*, command: Iterable[object] | None = None, **flags: Any) -> Run:
    """Submit a run. Each flag is a keyword, and `command` is what would follow `--`.

    Without `detach=True`, the run ends with this process. Raises Refused, or Unreachable.
    """
    return Run(api_calls.submit(flags, command))


def dry_run(*, command: Iterable[object] | None = None, **flags: Any) -> DryRun:
    """Make all the checks of `submit`, and create nothing."""
    return api_calls.dry_run(flags, command)


def open_run(run_name: _PathLike, base_folder: _PathLike | None = None) -> Run:
    """Return an existing run. Raises Refused if there is none of that name."""
    return Run(api_calls.open_run(os.fspath(run_name), _text_of(base_folder)))


def list_runs(base_folder: _PathLike | None = None) -> list[Run]:
    """Return the runs in a base folder, sorted by name."""
    return [Run(path) for path in api_calls.list_runs(_text_of(base_folder))]


def _text_of(path: _PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _add_flags_to_signature(function: Any) -> None:
    """List the flags as keywords, so that `help` and a notebook's completion show them."""
    signature, only = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    command, rest = signature.parameters.values()
    named = (inspect.Parameter(n, only, default=o.default) for n, o in options_of(Options).items())
    function.__signature__ = signature.replace(parameters=[command, *named, rest])


_add_flags_to_signature(submit)
_add_flags_to_signature(dry_run)
