"""`--on_end`: runs the user's line of bash once, when the run has ended for good."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from typing import BinaryIO

from psboot.base.errors import Refused
from psboot.base.hidden_variables import with_hidden
from psboot.base.text import exit_words
from psboot.launcher.control.run_status import status_of
from psboot.launcher.control.tracking import TrackedRun
from psboot.lifecycle.actions import Purpose
from psboot.plan import placeholders
from psboot.protocol.events import Note
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings

_SECONDS = 60
# For the clocks of two hosts, and for what a batch script does before it runs the line.
_SLACK_SECONDS = 15


def run_end_command(settings: Settings) -> str | None:
    """Run the line, unless another process has. Returns the note that it logs about a failure."""
    folder = RunFolder(settings.run_dir)
    if not settings.on_end:
        return None
    try:
        run = TrackedRun(folder)
        if run.view.live or run.settings.submission != settings.submission or not folder.is_mine:
            return None
        if not _claim(folder, settings.submission):
            return None
        try:
            problem = _run(run)
        finally:
            with contextlib.suppress(OSError):  # An old claim shows that the line has ended.
                os.utime(folder.end_command_claim(settings.submission), (0, 0))
    except (OSError, Refused) as error:
        return f"--on_end could not be run: {error}"
    if problem:
        run.log(Note(note := f"--on_end {problem}; see {folder.end_command_log}"))
    return note if problem else None


def finish_missed_end(run: TrackedRun) -> str | None:
    """Empty the queue and run the line, for a run that has ended with no supervisor left."""
    if not run.view.is_end_inferred:
        return None
    if run.view.successor:
        run.advance(Purpose.WAIT)
    return run_end_command(run.settings)


def is_end_command_due(run: TrackedRun) -> bool:
    """Tell whether the line of a run that has ended is running, or is about to be."""
    if not run.settings.on_end:
        return False
    try:
        began = os.path.getmtime(run.folder.end_command_claim(run.settings.submission))
    except OSError:
        began = 0 if run.view.is_end_inferred else run.view.updated_at
    return time.time() < began + _SECONDS + _SLACK_SECONDS


def _claim(folder: RunFolder, submission: str) -> bool:
    try:
        os.close(os.open(folder.end_command_claim(submission), os.O_CREAT | os.O_EXCL, 0o644))
    except FileExistsError:
        return False
    except OSError:
        pass  # A full disk is an ending that the user most wants to hear of.
    return True


def _run(run: TrackedRun) -> str | None:
    """Return what went wrong with the line, if anything did."""
    work_dir = run.view.submitted.work_dir if run.view.submitted else "."
    with tempfile.TemporaryFile("w+") as status, _open_log(run.folder) as log:
        print(json.dumps(status_of(run).as_dict(), indent=1), file=status)
        status.seek(0)
        shell = subprocess.Popen(
            ["bash", "-c", run.settings.on_end],
            stdin=status,
            stdout=log,
            stderr=log,
            cwd=work_dir if os.path.isdir(work_dir) else run.folder.path,
            env=_environment(run),
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),  # noqa: PLW1509
        )
    try:
        return exit_words(code) if (code := shell.wait(_SECONDS)) else None
    except subprocess.TimeoutExpired:
        return f"was killed after {_SECONDS} s"
    finally:
        if shell.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()


def _open_log(folder: RunFolder) -> BinaryIO:
    """Open the line's log. If the disk is full, the line runs without one."""
    try:
        return open(folder.end_command_log, "ab")
    except OSError:
        return open(os.devnull, "ab")


def _environment(run: TrackedRun) -> dict[str, str]:
    settings = run.settings
    values = {
        "state": run.view.state,
        "run_name": settings.run_name,
        "run_id": settings.run_id,
        "run_dir": run.folder.path,
        "train_dir": run.folder.train,
        "attempt": str(max(run.view.attempt, 0)),
    }
    return {
        **with_hidden(os.environ),
        **{f"PSBOOT_{name.upper()}": value for name, value in values.items()},
        **{
            name: placeholders.fill(text, values)
            for name, text in settings.env
            if placeholders.names_in([text]) <= values.keys()
        },
    }
