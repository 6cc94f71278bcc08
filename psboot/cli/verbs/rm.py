"""`psboot rm`: removes the folders of runs that have ended, after showing their size and asking."""

import os
import sys
from typing import Annotated

from msgspec import Struct

from psboot.base.errors import Refused
from psboot.base.text import counted, listed, size
from psboot.cli.verbs.verb import Verb, run_folders
from psboot.display.console import say, write
from psboot.display.tables import table
from psboot.launcher.control.removing import removable_bytes, remove
from psboot.runs.snapshots.outputs import only_in_copy_line
from psboot.spec.arguments import Given
from psboot.spec.options import Option, options_of
from psboot.spec.value_types import SWITCH


class _Flags(Struct):
    yes: Annotated[bool, Option(SWITCH, "Do not ask first.")] = False


def _rm(given: Given) -> int:
    folders = list({folder.path: folder for folder in run_folders(given)}.values())
    sizes = [removable_bytes(folder) for folder in folders]
    rows = [(size(count), folder.path) for folder, count in zip(folders, sizes, strict=True)]
    write("".join(f"{line}\n" for line in table(rows)))
    for folder in folders:
        if others := [os.path.basename(path) for path in folder.other_paths()]:
            say(f"{folder.path} will keep {listed(others, 4)}, which psboot did not put there")
        if outputs := only_in_copy_line(folder):
            say(f"{outputs}; that goes with the run")
    what = f"{counted(len(folders), 'run')} ({size(sum(sizes))})"
    if not given["yes"]:
        write(f"Remove {what}, with all checkpoints and logs? [y/N] ")
        answer = sys.stdin.buffer.readline()
        if answer.strip().lower() not in (b"y", b"yes"):
            write("" if answer.endswith(b"\n") else "\n")
            raise Refused("nothing was removed. Answer y, or add --yes.")
    for folder in folders:
        remove(folder)
    say(f"removed {what}")
    return 0


VERB = Verb(
    "rm",
    "Remove runs that have ended, with their checkpoints and logs.",
    _rm,
    options_of(_Flags),
    only_reads=False,
    runs="RUN...",
)
