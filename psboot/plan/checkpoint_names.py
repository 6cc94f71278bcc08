"""Reads from a checkpoint's name whether it is temporary, and which step it was saved at."""

import os
import re
from collections.abc import Iterable

from psboot.plan.tasks import Checkpoint

# These patterns are compiled on first use, since every agent imports them and few need them.
# `temp` before a number is a temperature, and `part` before one is a shard.
_TEMPORARY = (
    r"(?i)(?<![a-z])(tmp(?![a-z])|tmp\w{8}$|temp(?![a-z]|[-_=]?[0-9])|tempstate"
    r"|partial(?![a-z])|incomplete|unfinished|in[-_]?progress)|\.(part|lock|swp)$|~$"
)
_FRACTION = r"[0-9]+\.[0-9]+(e-?[0-9]+)?|[0-9]+e-[0-9]+"
_EPOCH = r"(?<![a-z])(?:epoch|ep)s?[-_=:.]?([0-9]+)"
_STEP_LABEL = r"(?:step|(?<![a-z])(?:it|iter|iteration|update))s?[-_=:.]?"
_STEP = rf"{_STEP_LABEL}([0-9]+)"
# A step as people shorten or group it: 10k, 1.5m or 1_000.
_SHORT_STEP = rf"({_STEP_LABEL})([0-9]+(?:\.[0-9]+)?)([km])(?![a-z])"
_GROUPED_STEP = rf"({_STEP_LABEL})([0-9]{{1,3}}(?:[_,][0-9]{{3}})+)(?![0-9.]?[0-9])"
# A number that stands alone or ends the word for a checkpoint, with the word before it.
_NUMBER = r"([a-z0-9]*?)(?:^|[-_=/.]+|(?<=checkpoint)|(?<=ckpt))([0-9]+)(?![a-z0-9])"
_NO_STEP = (
    r"\w*(loss|acc|accuracy|score|error|perplexity|reward|metric)|val|valid|test|err|ppl|bleu|rouge"
    r"|wer|cer|f1|map|m?iou|auc|mse|mae|rmse|psnr|fid|best|top|seed|lr|rank|shard|part|of|fold"
    r"|version|v|size|batch|bs|job|run|trial|worker"
)


def is_temporary(path: str, pattern: str) -> bool:
    """Tell whether a name marks a save in progress. Words of the user's own glob do not count."""
    return bool(re.search(_TEMPORARY, _varying_part(path, pattern, whole_names=False)))


def position_of(name: str) -> tuple[int, ...]:
    """Return the epoch and the step in a name, as far as it has them."""
    text = re.sub(
        _SHORT_STEP,
        lambda found: f"{found[1]}{round(float(found[2]) * (1e3 if found[3] == 'k' else 1e6))}",
        name.lower(),
    )
    text = re.sub(_GROUPED_STEP, lambda found: found[1] + re.sub("[_,]", "", found[2]), text)
    text = re.sub(_FRACTION, "x", text)
    labelled = [found[-1] for label in (_EPOCH, _STEP) if (found := re.findall(label, text))]
    numbers = [
        number for word, number in re.findall(_NUMBER, text) if not re.fullmatch(_NO_STEP, word)
    ]
    # Several numbers without a label could be a date, or anything else.
    return tuple(map(int, labelled or (numbers if len(numbers) == 1 else ())))


def newest_first(matches: Iterable[Checkpoint], pattern: str) -> list[Checkpoint]:
    """Order by file time, but never put a lower step before a higher one."""
    positions = {m: position_of(_varying_part(m.path, pattern, whole_names=True)) for m in matches}
    # Names that give an epoch and a step cannot be compared with those that give only one.
    earliest_above: dict[int, int] = {}
    keys = {}
    for match in sorted(positions, key=lambda m: (positions[m], m.modified), reverse=True):
        time, kind = match.modified, len(positions[match])
        if kind:
            time = earliest_above[kind] = min(time, earliest_above.get(kind, time))
        keys[match] = time, positions[match], match.modified, len(match.path), match.path
    return sorted(keys, key=keys.__getitem__, reverse=True)


def _varying_part(path: str, pattern: str, *, whole_names: bool) -> str:
    """Return the path from where the glob's first wildcard is, or from the name that has it."""
    # `glob.escape` writes a special character as `[*]`, which is no wildcard.
    fixed = re.match(r"(?:\[[*?[]\]|[^*?[])*", os.path.normpath(pattern) if pattern else "")
    prefix = re.sub(r"\[(.)\]", r"\1", fixed[0] if fixed else "")
    return path.removeprefix(prefix[: prefix.rfind("/") + 1] if whole_names else prefix)
