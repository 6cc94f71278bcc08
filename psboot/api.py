"""The Python API. Import these names from `psboot`."""

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from psboot.base import codec
from psboot.launcher.control.run_status import Status
from psboot.launcher.submitting.dry_run import DryRun
from psboot.spec.flag_files import SSH_FLAGS
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from psboot.ssh.target import Target, find_target

T = TypeVar("T")
_PathLike = str | os.PathLike[str]


class Run:
    """A handle on a run folder. Its methods act on the run's latest submission."""

    def __init__(self, path: str, target: Target | None = None) -> None:
        self._path, self._target = path, target

    @property
    def name(self) -> str:
        return os.path.basename(self._path)

    @property
    def path(self) -> str:
        """The run folder. Under `ssh`, it is on the cluster."""
        return self._path

    def status(self) -> Status:
        return _call(self._target, "status", Status, self.path)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the run to end in any state. After `timeout` seconds, raise TimeoutError."""
        return _call(self._target, "wait", Status, self.path, timeout)

    def logs(self, task: str | int | None = None, tail: int | None = None) -> str:
        """Return what a task has printed so far, or its last lines. The default is the chief."""
        return _call(
            self._target, "logs", str, self.path, None if task is None else str(task), tail
        )

    def cancel(self) -> Status:
        """Stop the run cleanly, and wait for it to end. Raises Unreachable."""
        return _call(self._target, "cancel", Status, self.path)

    def resume(
        self,
        *,
        from_checkpoint: _PathLike = "",
        command: Iterable[object] | None = None,
        **flags: Any,
    ) -> "Run":
        """Go on with the run, with its own flags and command but for those given. Raises Refused."""
        arguments = flags, command, self.path, os.fspath(from_checkpoint)
        return Run(_call(self._target, "resume", str, *arguments), self._target)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"psboot.Run({self.path!r})"


def submit(*, command: Iterable[object] | None = None, **flags: Any) -> Run:
    """Submit a run. Each flag is a keyword, and `command` is what would follow `--`.

    Without `detach=True`, the run ends with this process. Raises Refused, or Unreachable.
    """
    target = target_of(flags)
    return Run(_call(target, "submit", str, flags, command), target)


def dry_run(*, command: Iterable[object] | None = None, **flags: Any) -> DryRun:
    """Make all the checks of `submit`, and create nothing."""
    return _call(target_of(flags), "dry_run", DryRun, flags, command)


def open_run(
    run_name: _PathLike,
    base_folder: _PathLike | None = None,
    *,
    ssh: str | None = None,
    ssh_python: str | None = None,
) -> Run:
    """Return an existing run. Raises Refused if there is none of that name."""
    target = target_of({"ssh": ssh, "ssh_python": ssh_python})
    return Run(_call(target, "open_run", str, os.fspath(run_name), _text_of(base_folder)), target)


def list_runs(
    base_folder: _PathLike | None = None, *, ssh: str | None = None, ssh_python: str | None = None
) -> list[Run]:
    """Return the runs in a base folder, sorted by name."""
    target = target_of({"ssh": ssh, "ssh_python": ssh_python})
    paths = _call(target, "list_runs", list[str], _text_of(base_folder))
    return [Run(path, target) for path in paths]


def target_of(keywords: Mapping[str, Any], flags: Iterable[str] = ()) -> Target | None:
    """Return the cluster that the keywords, flags or default files name. Raises Refused."""
    files = keywords.get("flagfile") or ()
    file_flags = [
        f"--flagfile={file}" for file in (files if isinstance(files, list | tuple) else [files])
    ]
    names = [name for name in (*SSH_FLAGS, "flag_modules") if keywords.get(name) is not None]
    return find_target([*file_flags, *flags, *(f"--{name}={keywords[name]}" for name in names)])


def _call(target: Target | None, name: str, returns: type[T], *arguments: object) -> T:
    """Call a function of `api_calls`, here or on the cluster. A laptop imports none of it."""
    if target:
        from psboot.ssh.calls import call_on_cluster

        return cast("T", codec.convert(call_on_cluster(target, name, *arguments), returns))
    from psboot.launcher import api_calls

    return cast("T", getattr(api_calls, name)(*arguments))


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
