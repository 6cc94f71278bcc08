"""Parses `--sweep` into the axes of a grid."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from psboot.base.errors import Refused

MAX_TRIALS = 100_000
NAME = r"\w[\w.\-/]*"


class Axis(Struct, frozen=True):
    """One `--sweep NAME=V1,V2`. A value of None leaves the flag out."""

    name: str
    values: tuple[str | None, ...]
    # If a program gave the values, each as JSON, so that it gets them back as they were.
    given: tuple[str, ...] = ()


def parse_axes(texts: Sequence[str | Axis]) -> tuple[Axis, ...]:
    axes = tuple(_parse_axis(text) if isinstance(text, str) else text for text in texts)
    names = [axis.name for axis in axes]
    for name, values, _ in map(astuple, axes):
        if not (re.fullmatch(NAME, name) and values):
            raise Refused(f"--sweep {name!r} is not NAME=V1,V2, as in --sweep lr=0.1,0.01.")
        if names.count(name) > 1:
            raise Refused(f"--sweep names {name} twice. Put all its values in one --sweep.")
        if len(set(values)) < len(values):
            raise Refused(f"--sweep {name} repeats a value. To repeat trials, sweep over a seed.")
    if grid_size(axes) > MAX_TRIALS:
        raise Refused(
            f"the grid has {grid_size(axes):,} trials, above the limit of {MAX_TRIALS:,}. "
            "Use fewer values, or split it over several runs."
        )
    return axes


def _parse_axis(text: str) -> Axis:
    import csv  # Imported here because agents import this module but never parse options.

    name, _, listed = text.partition("=")
    if not re.fullmatch(NAME, name) or not listed:
        raise Refused(f"--sweep {text!r} is not NAME=V1,V2, as in --sweep lr=0.1,0.01.")
    quote = re.search(r"(?:^|,) *(['\"])", listed)
    csv.field_size_limit(max(csv.field_size_limit(), len(listed)))
    try:
        (values,) = csv.reader(
            [listed], quotechar=quote[1] if quote else '"', skipinitialspace=True, strict=True
        )
    except csv.Error as error:
        raise Refused(
            f'--sweep {name}: {error}. Quote whole values, as in {name}="64,64",32.'
        ) from None
    if "" in values and not re.search(r"(?:^|,) *(\"\"|'') *(?:,|$)", listed):
        raise Refused(f'--sweep {name} has a stray comma. Write an empty value as "".')
    return Axis(name, tuple(values))


def grid_size(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis.values) for axis in axes) if axes else 0


def as_given(axes: Sequence[Axis], parameters: Mapping[str, str]) -> dict[str, Any]:
    """Return a trial's parameters, with the values that a program gave in place of their text."""
    values: dict[str, Any] = dict(parameters)
    for axis in (axis for axis in axes if axis.given):
        values[axis.name] = json.loads(axis.given[axis.values.index(parameters.get(axis.name))])
    return values
