"""Parses a `python ...` command, so that a process with preloaded modules can run it."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

_INTERPRETER = re.compile(r"python[0-9.]*")
_PLAIN_OPTIONS = re.compile(r"-[bBdEIOPqsSuv]+|-[XW].+")
_WRAPPERS = ("uv", "pixi", "conda", "mamba", "micromamba")
# The options of their `run` that take a value. The value of any other would pass for the program.
_WRAPPER_OPTIONS = (
    *("-n", "--name", "-p", "--prefix", "--python", "-e", "--environment", "--manifest-path"),
    *("--project", "--package", "--extra", "--group", "--env-file"),
)


class PythonCommand(Struct, frozen=True):
    """A parsed command. `interpreter` includes its options. `kind` is "-m", "-c" or "script"."""

    interpreter: tuple[str, ...]
    kind: str
    target: str
    arguments: tuple[str, ...]
    # The words that come first, such as `uv run --frozen`.
    wrapper: tuple[str, ...] = ()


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


def parse_wrapped_python(argv: Sequence[str]) -> PythonCommand | None:
    """Like `parse_python`, and also for a call behind `uv run`, `pixi run` or `conda run`."""
    program = os.path.basename(argv[0]) if argv else ""
    if program not in _WRAPPERS or tuple(argv[1:2]) != ("run",):
        return parse_python(argv)
    index = 2
    while index < len(argv) and argv[index].startswith("-") and argv[index] != "-m":
        index += 2 if argv[index] in _WRAPPER_OPTIONS else 1
    wrapper, rest = tuple(argv[:index]), list(argv[index:])
    if program == "uv" and rest and (rest[0] == "-m" or rest[0].endswith(".py")):
        rest.insert(0, "python")
    python = parse_python(rest)
    # Such a Python may last only as long as the wrapper does.
    is_temporary = any(word.startswith(("--with", "--isolated", "--script")) for word in wrapper)
    return replace(python, wrapper=wrapper) if python and not is_temporary else None
