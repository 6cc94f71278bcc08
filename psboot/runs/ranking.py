"""Orders a sweep's trials by a number in their results."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from psboot.base.errors import Refused, suggestion
from psboot.base.text import listed
from psboot.runs.results import Result

_LOWER_IS_BETTER = r"loss|err(or)?|perplexity|ppl|r?mse|mae|nll|wer|cer|fid|cost"
_HIGHER_IS_BETTER = r"acc(uracy)?|score|reward|f1|auc|auroc|bleu|rouge|m?iou|precision|recall|r2"
_HELD_OUT = r"val(id|idation)?|eval|dev"


class Ranking(NamedTuple):
    """A number in the trials' results, and which end of it comes first."""

    key: str
    is_highest_first: bool

    def __str__(self) -> str:
        return f"{'highest' if self.is_highest_first else 'lowest'} {self.key}"

    def order(self, results: Mapping[int, Result]) -> list[int]:
        """Return the trial numbers in order. Those without the number, or with NaN, come last."""

        def place(trial: int) -> tuple[bool, float]:
            value = results[trial].numbers.get(self.key, math.nan)
            if isinstance(value, float) and math.isnan(value):
                return True, 0
            return False, -value if self.is_highest_first else value

        return sorted(results, key=place)


def ranking_of(results: Mapping[int, Result], sort: str | None = None) -> Ranking | None:
    """Return the ranking that `sort` names, as KEY or -KEY, or else a likely one. Raises Refused."""
    counts = Counter(name for result in results.values() for name in result.numbers)
    names = [name for name, _ in counts.most_common()]
    if not names:
        return None
    if sort:
        if (key := sort.removeprefix("-")) not in names:
            raise Refused(
                f"--sort: no trial's result has a number {key!r}.{suggestion(key, names)} "
                f"They have: {listed(names)}."
            )
        return Ranking(key, sort.startswith("-"))
    key = metrics_first(names)[0]
    return Ranking(key, _has(key, _HIGHER_IS_BETTER) and not _has(key, _LOWER_IS_BETTER))


def metrics_first(names: Iterable[str]) -> list[str]:
    """Order a result's names: known metrics before others, and of each the held-out ones first."""
    return sorted(names, key=_place_of)


@functools.cache
def _place_of(name: str) -> tuple[bool, bool]:
    return not _has(name, f"{_LOWER_IS_BETTER}|{_HIGHER_IS_BETTER}"), not _has(name, _HELD_OUT)


def _has(name: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()))
