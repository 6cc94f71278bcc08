"""Finds and fills in the `{psboot.NAME}` placeholders in the trainer's command."""

import re
from collections.abc import Mapping, Sequence

from psboot.base.errors import Refused, suggestion

_PLACEHOLDER = re.compile(r"\{psboot\.([^{}]*)\}")
_SHARE = r"share:([0-9]{1,18})"


def names_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def fill(word: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders in one pass, so that a value is never read as a placeholder."""

    def value_of(match: re.Match[str]) -> str:
        name = match[1]
        if share := re.fullmatch(_SHARE, name):
            return str(int(share[1]) // int(values["num_workers"]))
        if name not in values:
            raise Refused(
                f"unknown placeholder {match[0]}.{suggestion(name, values, 'psboot.')} "
                f"The names are: {', '.join(values)}, share:N."
            )
        return values[name]

    return _PLACEHOLDER.sub(value_of, word)
