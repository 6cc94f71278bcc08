"""`psboot resume`: goes on with a run that has ended, with its own flags and command."""

from psboot.base.errors import Refused
from psboot.cli.names import load_absl_flags
from psboot.cli.verbs.verb import Verb
from psboot.spec.arguments import Given
from psboot.spec.flag_files import split_command
from psboot.spec.options import Option
from psboot.spec.value_types import TEXT


def _resume(given: Given) -> int:
    from psboot.cli.launch import launch_invocation
    from psboot.launcher.submitting.rerunning import read_resumption

    name, *arguments = given["arguments"] or [""]
    if not name or name.startswith("-"):
        raise Refused(f"name the run first, as in `{VERB.usage}`.")
    checkpoint, arguments = _take_from(arguments)
    resumption = read_resumption(name, arguments, load_absl_flags, checkpoint)
    return launch_invocation(resumption.invocation, notes=resumption.notes)


def _take_from(arguments: list[str]) -> tuple[str, list[str]]:
    """Return the value of --from, and the other arguments, which are the launcher's."""
    for place, word in enumerate(split_command(arguments)[0]):
        flag, equals, value = word.partition("=")
        if flag == "--from":
            value = value if equals else "".join(arguments[place + 1 : place + 2])
            if not value or value.startswith("--"):
                raise Refused("--from needs the path of a checkpoint.")
            return value, arguments[:place] + arguments[place + (1 if equals else 2) :]
    return "", arguments


VERB = Verb(
    "resume",
    "Go on with a run that has ended. It takes all flags of `psboot --helpfull`.",
    _resume,
    {"from": Option(TEXT, "Go back to this checkpoint.", name="from")},
    only_reads=False,
    takes_command=True,
    runs="RUN [FLAGS]",
    launches=True,
)
