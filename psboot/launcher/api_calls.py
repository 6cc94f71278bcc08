"""The work behind the Python API's calls, on the machine that has the runs.

A run is given and returned as the path of its folder.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Iterable, Mapping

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
from psboot.launcher.submitting.dry_run import DryRun
from psboot.launcher.submitting.prepare import prepare
from psboot.plan.command import task_command
from psboot.runs.folder import RunFolder, find_run, runs_in
from psboot.runs.tail import as_last_drawn, start_of_last_lines
from psboot.runs.task_names import task_called
from psboot.spec.flag_files import site_default
from psboot.spec.options import options_of
from psboot.spec.run_options import Options

_log = logging.getLogger("psboot")


def status(path: str) -> Status:
    run = TrackedRun(RunFolder(path))
    return status_of(run, run.doubt)


def wait(path: str, timeout: float | None) -> Status:
    run = TrackedRun(RunFolder(path))
    if not run.wait(timeout):
        raise TimeoutError(f"{run.folder.name} is still {run.view.state} after {timeout:g} s")
    finish_missed_end(run)
    return status_of(run, run.doubt)


def logs(path: str, task: str | None, tail: int | None) -> str:
    folder = RunFolder(path)
    name = task_called(TrackedRun(folder), task)
    with contextlib.suppress(FileNotFoundError), open(folder.task_log(name), "rb") as file:
        if tail is None:
            return file.read().decode(errors="replace")
        file.seek(start_of_last_lines(file, tail))
        return as_last_drawn(file.read()).decode(errors="replace")
    return ""


def cancel(path: str) -> Status:
    _log.info("%s", cancelling.cancel(RunFolder(path)))
    return status(path)


def resume(
    flags: Mapping[str, object], command: Iterable[object] | None, path: str, checkpoint: str
) -> str:
    from psboot.launcher.submitting.rerunning import read_resumption

    base_folder, name = os.path.split(path)
    with contextlib.ExitStack() as stack:
        # The run's relative paths hold in the folder that it was submitted in.
        stack.callback(os.environ.__setitem__, "PWD", current_folder())
        stack.callback(os.chdir, os.getcwd())
        arguments = keywords.as_arguments({**flags, "base_folder": base_folder}, command)
        resumption = read_resumption(name, arguments, keywords.loader(stack), checkpoint)
        return submit_invocation(resumption.invocation)


def submit(flags: Mapping[str, object], command: Iterable[object] | None) -> str:
    with keywords.read_keywords(flags, command) as invocation:
        return submit_invocation(invocation)


def submit_invocation(invocation: Invocation) -> str:
    warn = functools.partial(_log.warning, "%s")
    prepared = prepare(invocation)
    if prepared.settings.dry_run:
        raise Refused("submit() cannot return a dry run. Call psboot.dry_run() instead.")
    for note in prepared.notes:
        _log.info("%s", note)
    with_smaller_retry(invocation, prepared, lambda run: submit_in_background(run, warn), warn)
    return prepared.settings.run_dir


def dry_run(flags: Mapping[str, object], command: Iterable[object] | None) -> DryRun:
    with keywords.read_keywords(flags, command) as invocation:
        prepared = prepare(invocation)
    settings, request = prepared.settings, prepared.request
    tasks = {c.task.name: task_command(settings, c, os.environ).argv for c in prepared.contexts}
    return DryRun(settings.run_dir, request.argv, request.script, tasks, prepared.notes)


def open_run(name: str, base_folder: str | None) -> str:
    return find_run(_absolute_base_folder(base_folder), name).path


def list_runs(base_folder: str | None) -> list[str]:
    return [folder.path for folder in runs_in(_absolute_base_folder(base_folder))]


def _absolute_base_folder(folder: str | None) -> str:
    default = options_of(Options)["base_folder"].default
    return absolute(site_default("base_folder", default) if folder is None else folder)
