"""Shows a run while it is supervised, and sums it up at its end."""

import gc
from collections.abc import Callable
from typing import BinaryIO

from psboot.backends.agent_processes import AgentProcesses
from psboot.display.console import PlainConsole
from psboot.display.summary import summary
from psboot.display.terminal import open_console
from psboot.launcher.control.user_commands import run_end_command
from psboot.launcher.supervising import foreground
from psboot.launcher.supervising.streams import Signals
from psboot.launcher.supervising.supervision import Supervision
from psboot.lifecycle.conclusion import exit_status
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.spec.settings import Settings


def show_until_end(  # noqa: PLR0913
    settings: Settings,
    folder: RunFolder,
    lock: BinaryIO,
    agents: AgentProcesses,
    signals: Signals,
    *,
    is_wanted: Callable[[], bool] = lambda: True,
    is_log: bool = False,
    check: Callable[[RunView], object] = lambda _view: None,
) -> int:
    """Supervise and show an attached run, and return the exit status.

    `check` sees the run once it has ended. If it raises, no summary is shown.
    """
    with open_console(settings, is_log=is_log) as console:
        supervision = Supervision(settings, folder, agents, signals, console)
        foreground.supervise_until_end(supervision, signals, lock, is_wanted)
        try:
            check(supervision.view)
            sum_up(console, settings, supervision.view)
        finally:
            signals.restore()  # All that is left is to wait for the reader.
        if problem := run_end_command(settings):
            console.say(problem)
    gc.freeze()  # The caller waits for our exit, and the last collections are slow.
    return exit_status(supervision.view.state)


def sum_up(console: PlainConsole, settings: Settings, view: RunView) -> None:
    console.end_view()
    console.write("".join(f"{line}\n" for line in summary(settings, view)))
