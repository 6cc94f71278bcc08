"""`psboot restart`: stops a run's tasks and starts them again in the same job."""

from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say
from psboot.launcher.control.restarting import restart
from psboot.spec.arguments import Given


def _restart(given: Given) -> int:
    restart(open_run(given), say)
    return 0


VERB = Verb(
    "restart",
    "Stop the tasks in good order, and start them again in the same job.",
    _restart,
    only_reads=False,
)
