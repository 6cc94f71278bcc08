"""Parses `--sweep` into the axes of a grid."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct

from psboot.base.errors import Refused

MAX_TRIALS = 100_000
NAME = r"\w[\w.\-/]*"


class Axis(Struct, frozen=True):
    """One `--sweep NAME=V1,V2`."""

    name: str
    values: tuple[str, ...]


def parse_axes(texts: Sequence[str]) -> tuple[Axis, ...]:
    axes = tuple(map(_parse_axis, texts))
    names = [axis.name for axis in axes]
    for name in names:
        if names.count(name) > 1:
            raise Refused(f"--sweep names {name} twice. Put all its values in one --sweep.")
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
    if len(set(values)) < len(values):
        raise Refused(f"--sweep {name} repeats a value. To repeat trials, sweep over a seed.")
    return Axis(name, tuple(values))


def grid_size(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis.values) for axis in axes) if axes else 0
