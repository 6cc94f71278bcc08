"""What the agent tells a fork server at its start, as a JSON list."""

from typing import NamedTuple

# The server prints this line before its imports, whose output each task's log then gets.
IMPORTS_BEGIN = "psboot: preloading"


class ServerPlan(NamedTuple):
    """The tasks run `python TARGET`, with `kind` as in `PythonCommand`."""

    kind: str
    target: str
    modules: list[str]
    # The kind and the target of the script whose imports `auto` stands for.
    scanned: list[str]
    # A pattern for the names of the variables that differ from task to task.
    varying: str
    # The variables under which a process sees the node's first card alone, if there is one.
    one_card: dict[str, str]
    # The server is out of date when one of these changes, or a file that it has read.
    watched_files: list[str]
    # The modules that an earlier try has found to be unsafe.
    unsafe: list[str]
