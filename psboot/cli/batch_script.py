"""`--role batch`: the batch script of a detached run, which supervises it and prints its progress."""

import sys
from collections.abc import Sequence

from psboot.agent.agent_config import read_submission
from psboot.base.errors import Refused
from psboot.cli.supervising import sum_up
from psboot.display.console import PlainConsole
from psboot.launcher.control.user_commands import run_end_command
from psboot.launcher.supervising import batch
from psboot.launcher.supervising.streams import Signals
from psboot.spec.submission import Ownership, ownership


def run_batch(run_dir: str, submission: str, srun: Sequence[str]) -> int:
    signals = Signals()
    signals.catch(batch.SIGNALS)
    try:
        settings, _, folder = read_submission(run_dir, submission)
        console = PlainConsole(settings, shows_output=False, is_log=True)
        view, status = batch.run_batch(settings, folder, srun, signals, console)
    except Refused as error:
        if ownership(run_dir, submission) is not Ownership.TAKEN:  # Or the log is another run's.
            print(f"psboot: the batch script cannot start: {error}", file=sys.stderr)
        return 2
    if not view.live:
        sum_up(console, settings, view)
        if problem := run_end_command(settings):
            console.say(problem)
    console.close()
    return status
