"""`psboot rerun`: starts a new run with an old one's flags and command, but for those given."""

from psboot.base.errors import Refused
from psboot.cli.names import load_absl_flags
from psboot.cli.verbs.verb import Verb
from psboot.spec.arguments import Given


def _rerun(given: Given) -> int:
    from psboot.cli.launch import launch_invocation
    from psboot.launcher.submitting.rerunning import read_rerun

    name, *arguments = given["arguments"] or [""]
    if not name or name.startswith("-"):
        raise Refused(f"name the old run first, as in `{VERB.usage}`.")
    rerun = read_rerun(name, arguments, load_absl_flags)
    return launch_invocation(rerun.invocation, rerun.code_from, rerun.notes)


VERB = Verb(
    "rerun",
    "Start a new run like an old one. It takes all flags of `psboot --helpfull`.",
    _rerun,
    only_reads=False,
    takes_command=True,
    runs="OLD --run_name NEW [FLAGS]",
    launches=True,
)
