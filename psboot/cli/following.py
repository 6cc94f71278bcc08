"""Shows a detached run as its launcher would show an attached one, for a laptop."""

import codecs
import contextlib
import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor

from psboot.backends.registry import backend_of
from psboot.base.errors import SchedulerError
from psboot.cli.supervising import sum_up
from psboot.display.console import PlainConsole
from psboot.display.terminal import is_terminal, open_console
from psboot.launcher.control.cancelling import cancel
from psboot.launcher.control.tracking import TrackedRun
from psboot.launcher.control.user_commands import finish_missed_end
from psboot.launcher.supervising.streams import Signals
from psboot.lifecycle.actions import Purpose
from psboot.lifecycle.conclusion import exit_status
from psboot.plan.frameworks import framework_of
from psboot.runs.folder import RunFolder
from psboot.runs.gpu_usage import GpuUseReader
from psboot.runs.record import RunRecord
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

_POLL_SECONDS = 0.1
_CHUNK = 1024 * 1024


def chief_log(settings: Settings) -> str:
    return RunFolder(settings.run_dir).task_log(framework_of(settings).chief)


def follow(settings: Settings, log_offset: int, signals: Signals) -> int:
    """Show a run until it ends, and return the exit status. Ctrl-C cancels the run.

    The chief's log is shown from `log_offset`. A hang-up ends this process, and not the run.
    """
    run = TrackedRun(RunFolder(settings.run_dir))
    gpus, interrupts = GpuUseReader(run.folder), 0
    cancelling: Future[str] | None = None
    with open_console(settings) as console, ThreadPoolExecutor(1) as pool:
        replay = _Replay(settings, log_offset, console)
        while replay.show_news() or run.view.live:
            for number in signals.take():
                if number != signal.SIGINT:
                    return 128 + number  # This waits for a cancel that has begun.
                interrupts += 1
                cancelling = cancelling or pool.submit(cancel, run.folder)
                if interrupts > 1:
                    console.say("killing all tasks")
                    with contextlib.suppress(SchedulerError):
                        backend_of(settings).kill_tasks(run)
            if cancelling and cancelling.done():
                cancelling.result()  # Slurm may not have answered.
            if is_terminal():
                gpus.update(run.view)
            console.refresh(run.view)
            time.sleep(_POLL_SECONDS if replay.is_at_end or console.is_behind else 0)
            if run.settings.submission != settings.submission:
                break  # The run has ended, and has been submitted again.
            run.refresh(Purpose.WAIT)
        if problem := finish_missed_end(run):
            console.say(problem)
        view = run.view if run.settings.submission == settings.submission else replay.view
        sum_up(console, settings, view)
    return 1 if view.live else exit_status(view.state)


class _Replay:
    """Passes the events of one submission and its chief's output to a console, and skips none."""

    def __init__(self, settings: Settings, log_offset: int, console: PlainConsole) -> None:
        self.view, self.is_at_end = RunView(), True
        self._events = RunRecord(RunFolder(settings.run_dir))
        self._submission, self._console = settings.submission, console
        self._log, self._offset = chief_log(settings), log_offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def show_news(self) -> bool:
        """Show what is new, as far as the reader keeps up. Returns whether more is waiting."""
        for record in self._events.read():
            if self._is_ours and not self.view.live:
                break
            self.view.apply(record)
            if self._is_ours:
                self._console.observe(self.view, record)
        self.is_at_end = True
        with contextlib.suppress(FileNotFoundError), open(self._log, "rb") as file:
            size = 0 if self._console.is_behind else _CHUNK
            if chunk := os.pread(file.fileno(), size, self._offset):
                self._offset += len(chunk)
                self._console.show_output(self._decoder.decode(chunk))
            self.is_at_end = len(chunk) < size
        return not self.is_at_end

    @property
    def _is_ours(self) -> bool:
        return bool(self.view.submitted and self.view.submitted.submission == self._submission)
