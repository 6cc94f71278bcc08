"""`--role supervisor`: the process that starts and supervises an attached run for the Python API."""

import os
import sys

from psboot.agent.agent_config import read_submission
from psboot.backends.registry import backend_of
from psboot.base import codec
from psboot.cli.supervising import show_until_end
from psboot.launcher.submitting.background_supervisor import Handover
from psboot.launcher.submitting.submit import Submission
from psboot.launcher.supervising import foreground
from psboot.launcher.supervising.streams import Signals


def run_background_supervisor(run_dir: str, submission: str) -> int:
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
