"""The trials of a sweep, and their numbers."""

import itertools
import json
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from psboot.plan.tasks import Task
from psboot.spec.settings import Settings


class Trial(Struct, frozen=True):
    """One point of the grid. `key` stands for its command and parameters."""

    number: int
    key: str
    parameters: dict[str, str]

    def at(self, slot: Task) -> Task:
        """Return the task that runs this trial in a slot, as a world of its own."""
        return replace(slot, index=self.number, rank=0, local_rank=0, parameters=self.parameters)


def trials_of(settings: Settings, known: Mapping[str, int]) -> Iterator[Trial]:
    """Yield the grid. Trials that ran before keep their number, and so their folder."""
    if not settings.sweep:
        return
    import hashlib  # It loads OpenSSL, which only a sweep's first node should pay for.

    fresh = itertools.count(max(known.values(), default=-1) + 1)
    names = [axis.name for axis in settings.sweep]
    for values in itertools.product(*(axis.values for axis in settings.sweep)):
        parameters = dict(zip(names, values, strict=True))
        identity = json.dumps([settings.given, parameters], sort_keys=True)
        key = hashlib.sha256(identity.encode()).hexdigest()[:20]
        yield Trial(known[key] if key in known else next(fresh), key, parameters)
