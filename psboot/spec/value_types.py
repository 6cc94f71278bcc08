"""The kinds of value that an option can take. They read text as absl's flags do."""

import re
import signal
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from psboot.base.linked_paths import absolute

# The value of `--num_nodes all`, until the backend has counted the nodes.
ALL_NODES = 0
# The fewest seconds without a step that mean a stall, unless --hang_timeout auto:FLOOR says so.
USUAL_HANG_FLOOR = 600.0


class Kind(Struct, frozen=True):
    """How an option's text becomes its value. `parse` raises ValueError with the problem."""

    parse: Callable[[str], Any]
    # The Python type that a typed caller, such as Hydra, passes.
    given_as: type = str
    # For an option that may be repeated: combines the parsed values into one.
    collect: Callable[[list[Any]], Any] | None = None
    # The value is another program's option, so it may begin with dashes.
    takes_options: bool = False

    @property
    def is_switch(self) -> bool:
        return self.given_as is bool


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError("it takes true or false")
    return text.lower() in ("true", "t", "1")


def _names(text: str) -> tuple[str, ...]:
    import csv  # Imported here because agents import this module but never parse options.

    try:
        return tuple(name.strip() for name in next(csv.reader([text], strict=True), ()))
    except csv.Error as error:
        raise ValueError(f"it takes a list with commas ({error})") from None


def _modules(text: str) -> tuple[str, ...]:
    if not all(part.isidentifier() for name in _names(text) for part in name.split(".")):
        raise ValueError("it takes module names, as in tensorflow,numpy, or auto")
    return _names(text)


def _signal(text: str) -> str:
    name = "SIG" + text.upper().removeprefix("SIG")
    for known in set(signal.Signals) - {signal.SIGSTOP}:
        if name == known.name or text == str(known.value):
            return known.name
    raise ValueError("it takes a signal, as TERM, INT or USR1")


def _readiness(text: str) -> str:
    if text not in ("server", "notify") and not re.match(r"log:.", text):
        raise ValueError("it takes server, notify or log:REGEX")
    try:
        re.compile(text.removeprefix("log:"))
    except re.error as error:
        raise ValueError(f"{text[4:]!r} is not a regular expression: {error}") from None
    return text


def _progress_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groupindex
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    if text and not groups:
        raise ValueError(r"it needs named groups, as in 'at (?P<step>\d+): (?P<loss>\S+)'")
    return text


def _count_or_all(text: str) -> int | None:
    if text != "all" and not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise ValueError("it takes a number from 1, or all")
    return None if text == "all" else int(text)


def _port_range(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r" *([0-9]{1,5}) *(?:[-:] *([0-9]{1,5}) *)?", text)
    if text and not (match and 1024 <= int(match[1]) <= int(match[2] or match[1]) <= 65535):
        raise ValueError("it takes LOW-HIGH, from 1024 to 65535, as in 50000-50100")
    return (int(match[1]), int(match[2] or match[1])) if match else None


def _node_count(text: str) -> int | tuple[int, int]:
    count = whole(1, 100_000).parse
    try:
        if match := re.fullmatch(r" *([0-9]+) *- *([0-9]+) *", text):
            low, high = count(match[1]), count(match[2])
        else:
            low = high = ALL_NODES if text == "all" else count(text)
    except ValueError as error:
        raise ValueError(f"{error}, a range such as 2-4, or all") from None
    if low > high:
        raise ValueError(f"the lower number comes first, as in {high}-{low}")
    return int(low) if low == high else (low, high)


def _hang_timeout(text: str) -> float | tuple[float] | None:
    """Return the seconds, or for `auto` its floor in a tuple."""
    word, colon, floor = text.partition(":")
    try:
        if word == "auto":
            return (seconds().parse(floor) if colon else USUAL_HANG_FLOOR,)
        return float(seconds(0).parse(text)) or None
    except ValueError as error:
        raise ValueError(f"{error}, auto, or auto:SECONDS") from None


def as_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the options' values as settings, where --num_nodes and --hang_timeout fill two fields."""
    count, timeout = values["num_nodes"], values.get("hang_timeout")
    low, high = count if isinstance(count, tuple) else (count, None)
    learnt = (
        {"hang_timeout": timeout[0], "learns_hang_timeout": True}
        if isinstance(timeout, tuple)
        else {}
    )
    return values | {"num_nodes": low, "max_nodes": high} | learnt


def _name_in_folder(text: str) -> str:
    if text.startswith("/") or ".." in text.split("/"):
        raise ValueError("it takes the name of a file inside each checkpoint's folder")
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("it takes NAME=VALUE")
    if name.startswith("PSBOOT_") or name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        raise ValueError(f"psboot sets {name} for each task")
    return name, value


def split_command(text: str) -> tuple[str, ...]:
    import shlex

    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise ValueError(f"it cannot be split as a shell would ({str(error).lower()})") from None


def whole(least: int = 1, most: int | None = None) -> Kind:
    def parse(text: str) -> int:
        try:
            number = int(text, {"0o": 8, "0x": 16}.get(text[:2], 10))
        except ValueError:
            raise ValueError("it takes a whole number") from None
        if number < least or (most is not None and number > most):
            raise ValueError(
                f"it takes a whole number from {least}" + (f" to {most}" if most else "")
            )
        return number

    return Kind(parse, int)


def seconds(least: float = 0.01) -> Kind:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            raise ValueError("it takes a number") from None
        if not least <= number < 1e9:  # This also refuses nan.
            raise ValueError(f"it takes a number of seconds from {least:g}")
        return number

    return Kind(parse, float)


SWITCH = Kind(_switch, bool)
TEXT = Kind(str)
# An empty value unsets what a default flag file has set.
TEXT_OR_UNSET = Kind(lambda text: text or None)
TEXTS = Kind(str, list, collect=tuple)
RUN_NAMES = Kind(str, list, collect=lambda names: tuple(dict.fromkeys(filter(None, names))))
OPTIONS = Kind(str, list, collect=tuple, takes_options=True)
VARIABLES = Kind(_variable, list, collect=tuple)
COMMAND = Kind(split_command)
NAMES = Kind(_names)
MODULES = Kind(_modules)
FOLDER = Kind(lambda text: text and absolute(text))
NAME_IN_FOLDER = Kind(_name_in_folder)
SIGNAL = Kind(_signal)
READINESS = Kind(_readiness)
PROGRESS_PATTERN = Kind(_progress_pattern)
COUNT_OR_ALL = Kind(_count_or_all)
NODE_COUNT = Kind(_node_count, object)
HANG_TIMEOUT = Kind(_hang_timeout, object)
PORT_RANGE = Kind(_port_range)
