"""`psboot wait`: waits for a run to end, prints its summary and exits with its status."""

from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say, write
from psboot.display.summary import summary
from psboot.launcher.control.user_commands import finish_missed_end
from psboot.lifecycle.conclusion import exit_status
from psboot.spec.arguments import Given


def _wait(given: Given) -> int:
    run, shown = open_run(given), ""
    while not run.wait(1):
        if run.doubt and run.doubt != shown:
            say(run.doubt, descriptor=2)
        shown = run.doubt
    if problem := finish_missed_end(run):
        say(problem, descriptor=2)
    write("".join(f"{line}\n" for line in summary(run.settings, run.view)))
    return exit_status(run.view.state)


VERB = Verb("wait", "Wait for a run to end, and exit as its launcher would: 0, 1 or 130.", _wait)
