"""Runs the user's lines of bash: `--on_end` once, and `--on_alert` for each alert."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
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
from psboot.runs.record import KnownRun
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
            problem = _prepared(run, settings.on_end, folder.end_command_log, run.doubt)()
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


class AlertCommands:
    """Runs `--on_alert` for each new alert of a run that is being supervised, one after another."""

    def __init__(self, run: KnownRun) -> None:
        self._run, self._taken = run, len(run.view.alerts)
        self._thread = ThreadPoolExecutor(1)
        self._running: list[Future[str | None]] = []

    def advance(self) -> list[str]:
        """Start the line for the new alerts, and return a note for each time that it has failed."""
        run, log = self._run, self._run.folder.alert_command_log
        for alert in run.view.alerts[self._taken :] if run.settings.on_alert else ():
            variables = {"PSBOOT_ALERT": alert.kind, "PSBOOT_ALERT_MESSAGE": alert.message}
            self._running.append(
                self._thread.submit(_prepared(run, run.settings.on_alert, log, **variables))
            )
        self._taken = len(run.view.alerts)
        done = [call for call in self._running if call.done()]
        self._running = [call for call in self._running if call not in done]
        problems = (call.exception() or call.result() for call in done if not call.cancelled())
        return [f"--on_alert {problem}; see {log}" for problem in problems if problem]

    def finish(self) -> list[str]:
        """Wait for the lines. Those that have not begun within a minute are left out."""
        notes = self.advance()
        wait(self._running, _SECONDS)
        self._thread.shutdown(cancel_futures=True)
        return notes + self.advance()


def _claim(folder: RunFolder, submission: str) -> bool:
    try:
        os.close(os.open(folder.end_command_claim(submission), os.O_CREAT | os.O_EXCL, 0o644))
    except FileExistsError:
        return False
    except OSError:
        pass  # A full disk is an ending that the user most wants to hear of.
    return True


def _prepared(
    run: KnownRun, line: str, log: str, doubt: str = "", **variables: str
) -> Callable[[], str | None]:
    """Return a call that runs the line for the run as it is now, and says what went wrong."""
    work_dir = run.view.submitted.work_dir if run.view.submitted else "."
    folder = work_dir if os.path.isdir(work_dir) else run.folder.path
    status = json.dumps(status_of(run, doubt).as_dict(), indent=1)
    return functools.partial(_run, line, status, log, folder, _environment(run) | variables)


def _run(line: str, status: str, log_path: str, folder: str, env: dict[str, str]) -> str | None:
    with tempfile.TemporaryFile("w+") as given, _open_log(log_path) as log:
        print(status, file=given)
        given.seek(0)
        shell = subprocess.Popen(
            ["bash", "-c", line],
            stdin=given,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=env,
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


def _open_log(path: str) -> BinaryIO:
    """Open the line's log. If the disk is full, the line runs without one."""
    try:
        return open(path, "ab")
    except OSError:
        return open(os.devnull, "ab")


def _environment(run: KnownRun) -> dict[str, str]:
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
