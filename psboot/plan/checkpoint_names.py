"""Reads from a name whether it can be a checkpoint's, and which step that was saved at."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from psboot.plan.savers import SAVERS
from psboot.plan.tasks import Checkpoint

# These patterns are compiled on first use, since every agent imports them and few need them.
# `temp` before a number is a temperature, and `part` before one is a shard.
_TEMPORARY = (
    r"(?i)(?<![a-z])(tmp(?![a-z])|tmp\w{8}$|temp(?![a-z]|[-_=]?[0-9])|tempstate"
    r"|partial(?![a-z])|incomplete|unfinished|in[-_]?progress)|\.(part|lock|swp)$|~$"
)
# Logs, event files and results.
_OUTPUT = (
    r"(?i)\.(log(\.[0-9]+)?|out|err|csv|tsv|jsonl|png|jpe?g|svg|pdf|html|wandb)$|tfevents"
    r"|^(wandb|mlruns|stdout|stderr)$|(?<![a-z])(logs?|results?|metrics?|scores?|stats|history"
    r"|summary|eval|report|predictions|output|stdout|stderr)(?![a-z]).*\.(json|txt)$"
)
# What describes a training. It may be part of a save, but is none by itself.
_DESCRIPTION = r"(?i)\.(py|sh|md|ya?ml|toml|gin)$|^(h?params|config|args|flags|opts?)\.(json|txt)$"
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


def is_output(name: str) -> bool:
    """Tell whether a name is that of a log, an event file or a result."""
    return bool(re.search(_OUTPUT, name))


def is_never_a_save(path: str, pattern: str) -> bool:
    """Tell whether a match is output or a description, which the glob does not ask for by name."""
    name, asked = os.path.basename(path), os.path.basename(pattern)
    return any(
        re.search(kind, name) and not re.search(kind, asked) for kind in (_OUTPUT, _DESCRIPTION)
    )


def form_of(name: str) -> str:
    """Return a name without its numbers. Only names of one form count the same thing."""
    return re.sub(r"(?<==)-?#|[0-9]+", "#", _with_plain_numbers(name))


def position_of(name: str) -> tuple[int, ...]:
    """Return the epoch and the step in a name, as far as it has them."""
    text = _with_plain_numbers(name).replace("#", "x")
    labelled = [found[-1] for label in (_EPOCH, _STEP) if (found := re.findall(label, text))]
    numbers = [
        number for word, number in re.findall(_NUMBER, text) if not re.fullmatch(_NO_STEP, word)
    ]
    # Several numbers without a label could be a date, or anything else.
    return tuple(map(int, labelled or (numbers if len(numbers) == 1 else ())))


def newest_first(matches: Iterable[Checkpoint], pattern: str) -> list[Checkpoint]:
    """Order by file time, but never put a lower step before a higher one of the same form."""
    by_form: dict[tuple[str, int], dict[Checkpoint, tuple[int, ...]]] = defaultdict(dict)
    for match in matches:
        name = _varying_part(match.path, pattern, whole_names=True)
        position = position_of(name)
        by_form[form_of(name), len(position)][match] = position
    keys = {}
    for (_, has_position), positions in by_form.items():
        goes_by_time = not has_position or _has_counted_again(positions)
        highest_first = sorted(positions, key=lambda m: (positions[m], m.modified), reverse=True)
        time = highest_first[0].modified
        for match in highest_first:
            time = match.modified if goes_by_time else min(time, match.modified)
            keys[match] = time, positions[match], match.modified, len(match.path), match.path
    return sorted(keys, key=keys.__getitem__, reverse=True)


def _has_counted_again(positions: Mapping[Checkpoint, tuple[int, ...]]) -> bool:
    """Tell whether a saver that forgets its count has saved a low number after the highest."""
    lowest, highest = (pick(positions, key=positions.__getitem__) for pick in (min, max))
    name = os.path.basename(lowest.path)
    may_count_again = any(re.fullmatch(saver.recounted_name, name) for saver in SAVERS)
    return may_count_again and lowest.modified > highest.modified


def _with_plain_numbers(name: str) -> str:
    """Return a name in lower case, with its steps written out and `#` for each fraction."""
    text = re.sub(
        _SHORT_STEP,
        lambda found: f"{found[1]}{round(float(found[2]) * (1e3 if found[3] == 'k' else 1e6))}",
        name.lower(),
    )
    text = re.sub(_GROUPED_STEP, lambda found: found[1] + re.sub("[_,]", "", found[2]), text)
    return re.sub(_FRACTION, "#", text)


def before_wildcards(pattern: str) -> str:
    """Return the text that all matches of a glob begin with."""
    # `glob.escape` writes a special character as `[*]`, which is no wildcard.
    fixed = re.match(r"(?:\[[*?[]\]|[^*?[])*", os.path.normpath(pattern) if pattern else "")
    return re.sub(r"\[(.)\]", r"\1", fixed[0] if fixed else "")


def _varying_part(path: str, pattern: str, *, whole_names: bool) -> str:
    """Return the path from where the glob's first wildcard is, or from the name that has it."""
    prefix = before_wildcards(pattern)
    return path.removeprefix(prefix[: prefix.rfind("/") + 1] if whole_names else prefix)
