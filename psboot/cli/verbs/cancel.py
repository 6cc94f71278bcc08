"""`psboot cancel`: stops a run cleanly and waits for it to end."""

from psboot.cli.verbs.verb import Verb, run_folder
from psboot.display.console import say
from psboot.launcher.control.cancelling import cancel
from psboot.spec.arguments import Given


def _cancel(given: Given) -> int:
    say(cancel(run_folder(given)))
    return 0


VERB = Verb(
    "cancel", "Stop a run in good order, and wait for it to end.", _cancel, only_reads=False
)
