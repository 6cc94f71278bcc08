"""`--role supervisor`: the process that starts and supervises an attached run for the Python API."""

import os
import sys

from psboot.agent.agent_config import read_submission
from psboot.backends.registry import backend_of
from psboot.base import codec
from psboot.base.signals import FOREGROUND_SIGNALS
from psboot.launcher.supervising.streams import Signals
from psboot.protocol.supervisor_input import SupervisorInput


def run_background_supervisor(run_dir: str, submission: str) -> int:
    signals = Signals()
    signals.catch(FOREGROUND_SIGNALS)
    if not (text := sys.stdin.buffer.read()):
        return 2  # The submission failed after all.
    given: SupervisorInput = codec.decode(text, SupervisorInput)
    settings, _, folder = read_submission(run_dir, submission)
    agents = backend_of(settings).start(settings, given.argv, os.environ)
    from psboot.cli.supervising import show_until_end  # Imported while the agents start.

    with open(given.lock, "ab") as lock:
        is_wanted = given.caller.runs_here
        return show_until_end(
            settings, folder, lock, agents, signals, is_wanted=is_wanted, is_log=True
        )
