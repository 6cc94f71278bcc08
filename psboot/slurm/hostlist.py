"""Expands Slurm's host lists without scontrol, which may be missing and accepts bad lists."""

import itertools
import re

_MAX_HOSTS = 1_000_000
_ITEM = re.compile(r"(?:[^,\[\]\s]|\[[^\[\]]*\])+")


def expand(hostlist: str) -> list[str]:
    """Turn `n[01-02,7],a` into names, keeping order and padding. Raises ValueError."""
    items = _ITEM.findall(hostlist)
    if not items or ",".join(items) != hostlist.strip():
        raise ValueError(f"{hostlist!r} is not a Slurm host list")
    hosts: list[str] = []
    for item in items:
        pieces = re.split(r"\[([^\]]*)\]", item)
        choices = [
            _expand_ranges(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)
        ]
        hosts += map("".join, itertools.islice(itertools.product(*choices), _MAX_HOSTS + 1))
        if len(hosts) > _MAX_HOSTS:
            raise ValueError(f"{hostlist!r} names more than {_MAX_HOSTS:,} hosts")
    return hosts


def _expand_ranges(group: str) -> list[str]:
    numbers: list[str] = []
    for span in group.split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", span)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < _MAX_HOSTS:
            raise ValueError(f"[{group}] is not a rising range of host numbers")
        first, last = int(match[1]), int(match[2] or match[1])
        numbers += [str(number).zfill(len(match[1])) for number in range(first, last + 1)]
    return numbers
