"""Turns the Python API's keyword arguments into flags, so that they get the same checks."""

import contextlib
import csv
import enum
import functools
import io
import json
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from psboot.base.errors import Refused
from psboot.launcher.checking.invocation import Invocation, load_trainer_flags, read_invocation
from psboot.spec.arguments import PREFIX, spellings
from psboot.spec.flag_files import with_defaults
from psboot.spec.grid import Axis
from psboot.spec.options import options_of
from psboot.spec.run_options import Options
from psboot.spec.trainer_flags import Loader
from psboot.trainer_flags.in_subprocess import SubprocessFlags

_ALWAYS_REPEAT = {"flagfile", *(n for n, o in options_of(Options).items() if o.kind.collect)}


@contextlib.contextmanager
def read_keywords(
    keywords: Mapping[str, object], command: Iterable[object] | None, flags: Sequence[str] = ()
) -> Iterator[Invocation]:
    """Yield the invocation for the keywords, followed by the literal `flags`. Raises Refused."""
    command_words = _command_words(command)
    keywords = {name: _rereadable(value) for name, value in keywords.items()}
    with contextlib.ExitStack() as stack:
        load = loader(stack)
        # It takes two passes: which flags repeat is known only after loading the trainer's flags.
        first_pass = with_defaults([*_flags_for(keywords, _ALWAYS_REPEAT), *flags])
        trainer_flags = load_trainer_flags(first_pass, command_words[1:], load).by_name
        psboot_options = spellings(options_of(Options), trainer_flags)
        repeating = {"flagfile", *(name for name, flag in trainer_flags.items() if flag.repeats)}
        repeating |= {name for name, option in psboot_options.items() if option.kind.collect}
        flag_words = [*_flags_for(keywords, repeating), *flags]
        axes = _axes(keywords.get("sweep"))
        words = [word._replace(parsed=axes.get(word.text)) for word in with_defaults(flag_words)]
        yield read_invocation([*flag_words, *command_words], load, words=words)


def as_arguments(keywords: Mapping[str, object], command: Iterable[object] | None) -> list[str]:
    """Return the command line for some keywords that change an earlier run's flags."""
    return [*_flags_for(keywords, _ALWAYS_REPEAT), *_command_words(command)]


def loader(stack: contextlib.ExitStack) -> Loader:
    """Return a loader of the trainer's flags that leaves the caller's own absl alone."""
    return functools.cache(functools.partial(SubprocessFlags, stack))


def _command_words(command: Iterable[object] | None) -> list[str]:
    if isinstance(command, str | bytes):
        raise Refused('command takes a list of words, as in ["python", "train.py"].')
    return [] if command is None else ["--", *map(_text, command)]


def _axes(sweep: object) -> dict[str, Axis]:
    """Return each axis that is given as values, by its flag, whose text would lose their types."""
    axes = {}
    for name, given in sweep.items() if isinstance(sweep, Mapping) else ():
        if given is not None and not isinstance(given, str):
            values = list(given) if _is_collection(given) else [given]
            texts = tuple(None if value is None else _text(value) for value in values)
            flag = f"--sweep={name}={_entry_text('sweep', given)}"
            axes[flag] = Axis(str(name), texts, tuple(map(_as_json, values)))
    return axes


def _as_json(value: Any) -> str:
    """Return a value as JSON. One that JSON cannot hold, such as a path, becomes its flag's text."""
    try:
        plain = value.tolist() if hasattr(value, "tolist") else value  # It is NumPy's.
        return json.dumps(plain, allow_nan=False)
    except (TypeError, ValueError):
        return json.dumps(_text(value))


def _rereadable(value: object) -> object:
    """Replace each iterator in the value with a list, so that it can be read twice."""
    if isinstance(value, Mapping):
        return {key: _rereadable(item) for key, item in value.items()}
    return list(value) if isinstance(value, Iterator) else value


def _flags_for(keywords: Mapping[str, object], repeating: Collection[str]) -> list[str]:
    """Return the keywords as flags. A list repeats a flag in `repeating`, or is comma-joined."""
    return [
        word
        for name, value in keywords.items()
        for word in _flags_for_keyword(name, value, repeating)
    ]


def _flags_for_keyword(name: str, value: object, repeating: Collection[str]) -> Iterator[str]:
    if value is None:
        return
    if isinstance(value, Mapping):
        if name not in repeating:
            raise Refused(f"{name} cannot be a mapping.")
        value = [
            f"{key}={_entry_text(name, item)}" for key, item in value.items() if item is not None
        ]
    elif name.removeprefix(PREFIX) == "ps_command" and name not in repeating:
        value = _entry_text("sidecar", value)
    for item in value if name in repeating and _is_collection(value) else [value]:  # type: ignore[attr-defined]
        if item is not None:
            yield f"--{name}={_text(item)}"


def _entry_text(name: str, value: object) -> str:
    """Format the value of one mapping entry: as a command line if it is one, else as CSV."""
    if name.removeprefix(PREFIX) in ("sidecar", "service") and _is_collection(value):
        return shlex.join(map(_text, value))  # type: ignore[call-overload]
    return _text(value, csv.QUOTE_NONNUMERIC)


def _is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _text(value: object, quoting: int = csv.QUOTE_MINIMAL) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str | bytes | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, Iterable):
        return str(value)
    line = io.StringIO()
    csv.writer(line, quoting=quoting, lineterminator="").writerow(map(_text, value))  # type: ignore[arg-type]
    return line.getvalue()
