"""The grid of a sweep, and the numbers of its trials."""

import csv
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from psboot.base.errors import UsageError
from psboot.spec.settings import Axis, Settings

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class Trial:
    """One point of the grid. `key` stands for its command and parameters."""

    number: int
    key: str
    parameters: dict[str, str]


def parse_axes(texts: Sequence[str]) -> tuple[Axis, ...]:
    axes = tuple(map(_parse_axis, texts))
    names = [axis.name for axis in axes]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"--sweep names {name} twice. Put all its values in one --sweep.")
    if grid_size(axes) > MAX_TRIALS:
        raise UsageError(
            f"the grid has {grid_size(axes):,} trials, above the limit of {MAX_TRIALS:,}. "
            "Use fewer values, or split it over several runs."
        )
    return axes


def _parse_axis(text: str) -> Axis:
    name, _, listed = text.partition("=")
    if not re.fullmatch(r"\w[\w.\-/]*", name) or not listed:
        raise UsageError(f"--sweep {text!r} is not NAME=V1,V2, as in --sweep lr=0.1,0.01.")
    quote = re.search(r"(?:^|,) *(['\"])", listed)
    csv.field_size_limit(max(csv.field_size_limit(), len(listed)))
    try:
        (values,) = csv.reader(
            [listed], quotechar=quote[1] if quote else '"', skipinitialspace=True, strict=True
        )
    except csv.Error as error:
        raise UsageError(
            f'--sweep {name}: {error}. Quote whole values, as in {name}="64,64",32.'
        ) from None
    if "" in values and not re.search(r"(?:^|,) *(\"\"|'') *(?:,|$)", listed):
        raise UsageError(f'--sweep {name} has a stray comma. Write an empty value as "".')
    if len(set(values)) < len(values):
        raise UsageError(f"--sweep {name} repeats a value. To repeat trials, sweep over a seed.")
    return Axis(name, tuple(values))


def grid_size(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis.values) for axis in axes)


def trials_of(settings: Settings, known: Mapping[str, int]) -> Iterator[Trial]:
    """Yield the grid. Trials that ran before keep their number, and so their folder."""
    fresh = itertools.count(max(known.values(), default=-1) + 1)
    names = [axis.name for axis in settings.sweep]
    for values in itertools.product(*(axis.values for axis in settings.sweep)):
        parameters = dict(zip(names, values, strict=True))
        identity = json.dumps([settings.given, parameters], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:20]
        yield Trial(known[key] if key in known else next(fresh), key, parameters)
