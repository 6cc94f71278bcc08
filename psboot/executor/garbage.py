"""Frees a call's cyclic garbage before the next call, since it may hold a GPU's memory."""

import gc
import time

# For this long, a call's objects are kept out of the oldest generation.
_SHORT_SECONDS = 0.25
_NEVER = 2**30
# Full collections that no call has made necessary take about one part in this many of the time.
_TIME_PER_COLLECTION = 50


class GarbageCollector:
    """Searches only the young generations while those hold all that the call has made.

    A full collection takes a tenth of a second once a large library is imported.
    """

    def __init__(self) -> None:
        self.needs_full_collection = False
        self._usual = self._for_short_calls = gc.get_threshold()
        self._short_until = self._next_full = 0.0
        gc.callbacks.append(self._watch_collection)

    def before_call(self) -> None:
        if (current := gc.get_threshold()) != self._for_short_calls:
            self._usual = current
        self._for_short_calls = (self._usual[0], _NEVER, self._usual[2])
        gc.set_threshold(*self._for_short_calls)
        self._short_until = time.monotonic() + _SHORT_SECONDS

    def after_call(self) -> None:
        began = time.monotonic()
        # A call may also drop what an earlier one has made, which only a full collection finds.
        if self.needs_full_collection or began > self._next_full:
            gc.collect()
            self._next_full = began + (time.monotonic() - began) * _TIME_PER_COLLECTION
        else:
            gc.collect(1)
        self.needs_full_collection = False

    def _watch_collection(self, _phase: str, facts: dict[str, int]) -> None:
        if facts["generation"]:  # What survives this collection goes to the oldest generation.
            self.needs_full_collection = True
        elif time.monotonic() > self._short_until and gc.get_threshold() == self._for_short_calls:
            gc.set_threshold(*self._usual)
