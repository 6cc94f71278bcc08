"""`psboot wait`: waits for a run to end, prints its summary and exits with its status."""

from psboot.cli.verbs.verb import Verb, open_run
from psboot.display.console import say, write
from psboot.display.summary import summary
from psboot.launcher.control.end_command import run_missed_end_command
from psboot.lifecycle.conclusion import exit_status
from psboot.spec.arguments import Given


def _wait(given: Given) -> int:
    run, doubt = open_run(given), ""
    while not run.wait(1):
        if doubt != (doubt := run.doubt) and doubt:
            say(doubt, descriptor=2)
    if problem := run_missed_end_command(run):
        say(problem, descriptor=2)
    write("".join(f"{line}\n" for line in summary(run.settings, run.view)))
    return exit_status(run.view.state)


VERB = Verb("wait", "Wait for a run to end, and exit as its launcher would: 0, 1 or 130.", _wait)
