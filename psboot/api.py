"""The Python API. Import these names from `psboot`."""

import contextlib
import functools
import inspect
import logging
import os
import shlex
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, current_folder
from psboot.launcher.checking import keywords
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.control import cancelling
from psboot.launcher.control.run_status import Status, status_of
from psboot.launcher.control.tracking import TrackedRun
from psboot.launcher.control.user_commands import finish_missed_end
from psboot.launcher.submitting.admission import with_smaller_retry
from psboot.launcher.submitting.background_supervisor import submit_in_background
from psboot.launcher.submitting.prepare import prepare
from psboot.plan.command import task_command
from psboot.runs.folder import RunFolder, find_run, runs_in
from psboot.runs.tail import as_last_drawn, start_of_last_lines
from psboot.runs.task_names import task_called
from psboot.spec.flag_files import site_default
from psboot.spec.options import options_of
from psboot.spec.run_options import Options

_PathLike = str | os.PathLike[str]
_log = logging.getLogger("psboot")


class Run:
    """A handle on a run folder. Its methods act on the run's latest submission."""

    def __init__(self, path: str) -> None:
        self._folder = RunFolder(path)

    @property
    def name(self) -> str:
        return self._folder.name

    @property
    def path(self) -> str:
        """The run folder."""
        return self._folder.path

    def status(self) -> Status:
        run = TrackedRun(self._folder)
        return status_of(run, run.doubt)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the run to end in any state. After `timeout` seconds, raise TimeoutError."""
        run = TrackedRun(self._folder)
        if not run.wait(timeout):
            raise TimeoutError(f"{self.name} is still {run.view.state} after {timeout:g} s")
        finish_missed_end(run)
        return status_of(run, run.doubt)

    def logs(self, task: str | int | None = None, tail: int | None = None) -> str:
        """Return what a task has printed so far, or its last lines. The default is the chief."""
        name = task_called(TrackedRun(self._folder), None if task is None else str(task))
        with (
            contextlib.suppress(FileNotFoundError),
            open(self._folder.task_log(name), "rb") as file,
        ):
            if tail is None:
                return file.read().decode(errors="replace")
            file.seek(start_of_last_lines(file, tail))
            return as_last_drawn(file.read()).decode(errors="replace")
        return ""

    def cancel(self) -> Status:
        """Stop the run cleanly, and wait for it to end. Raises Unreachable."""
        _log.info("%s", cancelling.cancel(self._folder))
        return self.status()

    def resume(
        self,
        *,
        from_checkpoint: _PathLike = "",
        command: Iterable[object] | None = None,
        **flags: Any,
    ) -> "Run":
        """Go on with the run, with its own flags and command but for those given. Raises Refused."""
        from psboot.launcher.submitting.rerunning import read_resumption

        flags["base_folder"] = os.path.dirname(self.path)
        with contextlib.ExitStack() as stack:
            # The run's relative paths hold in the folder that it was submitted in.
            stack.callback(os.environ.__setitem__, "PWD", current_folder())
            stack.callback(os.chdir, os.getcwd())
            arguments, load = keywords.as_arguments(flags, command), keywords.loader(stack)
            resumption = read_resumption(self.name, arguments, load, os.fspath(from_checkpoint))
            return submit_invocation(resumption.invocation)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"psboot.Run({self.path!r})"


class DryRun(Struct, frozen=True):
    """What `submit` would do."""

    run_dir: str
    """The run folder that it would use."""
    argv: tuple[str, ...]
    """The srun or sbatch command, or under the local backend the command of each agent."""
    script: str
    """The batch script, if there is one."""
    tasks: dict[str, tuple[str, ...]]
    """The command of each task that would start first, if the nodes are as expected."""
    notes: list[str]
    """The notes that the launcher would print."""

    def __str__(self) -> str:
        return "\n".join([shlex.join(self.argv), *self.script.splitlines()])


def submit(*, command: Iterable[object] | None = None, **flags: Any) -> Run:
    """Submit a run. Each flag is a keyword, and `command` is what would follow `--`.

    Without `detach=True`, the run ends with this process. Raises Refused, or Unreachable.
    """
    with keywords.read_keywords(flags, command) as invocation:
        return submit_invocation(invocation)


def submit_invocation(invocation: Invocation) -> Run:
    warn = functools.partial(_log.warning, "%s")
    prepared = prepare(invocation)
    if prepared.settings.dry_run:
        raise Refused("submit() cannot return a dry run. Call psboot.dry_run() instead.")
    for note in prepared.notes:
        _log.info("%s", note)
    with_smaller_retry(invocation, prepared, lambda run: submit_in_background(run, warn), warn)
    return Run(prepared.settings.run_dir)


def dry_run(*, command: Iterable[object] | None = None, **flags: Any) -> DryRun:
    """Make all the checks of `submit`, and create nothing."""
    with keywords.read_keywords(flags, command) as invocation:
        prepared = prepare(invocation)
    settings, request = prepared.settings, prepared.request
    tasks = {c.task.name: task_command(settings, c, os.environ).argv for c in prepared.contexts}
    return DryRun(settings.run_dir, request.argv, request.script, tasks, prepared.notes)


def open_run(run_name: _PathLike, base_folder: _PathLike | None = None) -> Run:
    """Return an existing run. Raises Refused if there is none of that name."""
    return Run(find_run(_absolute_base_folder(base_folder), os.fspath(run_name)).path)


def list_runs(base_folder: _PathLike | None = None) -> list[Run]:
    """Return the runs in a base folder, sorted by name."""
    return [Run(folder.path) for folder in runs_in(_absolute_base_folder(base_folder))]


def _absolute_base_folder(folder: _PathLike | None) -> str:
    default = options_of(Options)["base_folder"].default
    return absolute(site_default("base_folder", default) if folder is None else os.fspath(folder))


def _add_flags_to_signature(function: Any) -> None:
    """List the flags as keywords, so that `help` and a notebook's completion show them."""
    signature, only = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    command, rest = signature.parameters.values()
    named = (inspect.Parameter(n, only, default=o.default) for n, o in options_of(Options).items())
    function.__signature__ = signature.replace(parameters=[command, *named, rest])


_add_flags_to_signature(submit)
_add_flags_to_signature(dry_run)
