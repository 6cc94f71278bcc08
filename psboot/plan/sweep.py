"""The trials of a sweep, and their numbers."""

import itertools
import json
from collections.abc import Iterator, Mapping

from msgspec import Struct

from psboot.spec.settings import Settings
from psboot.spec.trial_file import TrialTable


class Trial(Struct, frozen=True):
    """One point of the grid. `key` stands for its command and parameters."""

    number: int
    key: str
    parameters: dict[str, str]


def trials_of(settings: Settings, known: Mapping[str, int]) -> Iterator[Trial]:
    """Yield the grid. Trials that ran before keep their number, and so their folder."""
    if not settings.trial_count:
        return
    import hashlib  # It loads OpenSSL, which only a sweep's first node should pay for.

    fresh = itertools.count(max(known.values(), default=-1) + 1)
    table = settings.sweep_file or TrialTable((), ((),))
    for row, *values in itertools.product(table.rows, *(axis.values for axis in settings.sweep)):
        pairs = zip(settings.swept_names, (*row, *values), strict=True)
        parameters = {name: str(value) for name, value in pairs if value is not None}
        identity = json.dumps([settings.given, parameters], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:20]
        yield Trial(known[key] if key in known else next(fresh), key, parameters)
