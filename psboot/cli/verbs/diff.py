"""`psboot diff`: shows what differs between two runs."""

from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb, run_folders
from psboot.display.differences import difference_lines
from psboot.launcher.control.tracking import TrackedRun
from psboot.spec.arguments import Given


def _diff(given: Given) -> int:
    if len(given["runs"]) != 2:
        raise Refused(f"name two runs, as in `{VERB.usage}`.")
    print("\n".join(difference_lines(*map(TrackedRun, run_folders(given)))))
    return 0


VERB = Verb("diff", "Show what differs between two runs, and their results.", _diff, runs="A B")
