"""Parses a `python ...` command, so that a process with preloaded modules can run it."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct

_INTERPRETER = re.compile(r"python[0-9.]*")
_PLAIN_OPTIONS = re.compile(r"-[bBdEIOPqsSuv]+|-[XW].+")


class PythonCommand(Struct, frozen=True):
    """A parsed command. `interpreter` includes its options. `kind` is "-m", "-c" or "script"."""

    interpreter: tuple[str, ...]
    kind: str
    target: str
    arguments: tuple[str, ...]


def parse_python(argv: Sequence[str]) -> PythonCommand | None:
    """Return None for a command that is not a plain call of Python."""
    if not (argv and _INTERPRETER.fullmatch(os.path.basename(argv[0]))):
        return None
    index = 1
    while index < len(argv):
        word, interpreter = argv[index], tuple(argv[:index])
        if word in ("-m", "-c") and index + 1 < len(argv):
            return PythonCommand(interpreter, word, argv[index + 1], tuple(argv[index + 2 :]))
        if not word.startswith("-"):
            return PythonCommand(interpreter, "script", word, tuple(argv[index + 1 :]))
        if word in ("-X", "-W"):
            index += 1
        elif not _PLAIN_OPTIONS.fullmatch(word):
            return None
        index += 1
    return None
