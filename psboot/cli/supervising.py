"""The processes that supervise a run and print its progress: launcher, background, batch script."""

import gc
import os
import sys
from collections.abc import Callable, Sequence

from psboot.agent.agent_config import read_submission
from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.registry import backend_of
from psboot.base import codec
from psboot.base.errors import Refused
from psboot.display.console import PlainConsole
from psboot.display.summary import summary
from psboot.display.terminal import open_console
from psboot.launcher.control.end_command import run_end_command
from psboot.launcher.submitting.background_supervisor import Handover
from psboot.launcher.submitting.submit import Submission
from psboot.launcher.supervising import batch, foreground
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision
from psboot.runs.conclusion import exit_status
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.spec.submission import Ownership, ownership


def show_until_end(  # noqa: PLR0913
    settings: Settings,
    submission: Submission,
    agents: AgentProcesses,
    signals: Signals,
    is_wanted: Callable[[], bool] = lambda: True,
    *,
    check: Callable[[Settings, RunView], object] = lambda _settings, _view: None,
) -> int:
    """Supervise and show an attached run, and return the exit status.

    `check` sees the run once it has ended. If it raises, no summary is shown.
    """
    with open_console(settings) as console:
        supervision = Supervision(settings, submission.folder, agents, signals, console)
        foreground.supervise_until_end(supervision, signals, submission.lock, is_wanted)
        try:
            check(settings, supervision.view)
            _sum_up(console, settings, supervision.view)
        finally:
            signals.restore()  # All that is left is to wait for the reader.
        if problem := run_end_command(settings):
            console.say(problem)
    gc.freeze()  # The caller waits for our exit, and the last collections are slow.
    return exit_status(supervision.view.state)


def run_background_supervisor(run_dir: str, submission: str) -> int:
    """`--role supervisor`."""
    signals = Signals()
    signals.catch(foreground.SIGNALS)
    if not (text := sys.stdin.buffer.read()):
        return 2  # The submission failed after all.
    handover: Handover = codec.decode(text, Handover)
    settings, _, folder = read_submission(run_dir, submission)
    agents = backend_of(settings).start(settings, handover.argv, os.environ)
    with open(handover.lock, "ab") as lock:
        claimed = Submission(folder, lock, None)
        return show_until_end(settings, claimed, agents, signals, handover.caller.runs_here)


def run_batch(run_dir: str, submission: str, srun: Sequence[str]) -> int:
    """`--role batch`."""
    signals = Signals()
    signals.catch(batch.SIGNALS)
    try:
        if "SLURM_JOB_ID" not in os.environ:
            raise Refused("it is not in a Slurm job")  # noqa: TRY301
        settings, _, folder = read_submission(run_dir, submission)
    except Refused as error:
        if ownership(run_dir, submission) is not Ownership.TAKEN:  # Or the log is another run's.
            print(f"psboot: the batch script cannot start: {error}", file=sys.stderr)
        return 2
    console = PlainConsole(settings, shows_output=False)
    view, status = batch.run_batch(settings, folder, srun, signals, console)
    if not view.live:
        _sum_up(console, settings, view)
        if problem := run_end_command(settings):
            console.say(problem)
    console.close()
    return status


def _sum_up(console: PlainConsole, settings: Settings, view: RunView) -> None:
    console.end_view()
    console.write("".join(f"{line}\n" for line in summary(settings, view)))
