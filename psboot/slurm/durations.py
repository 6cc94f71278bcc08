"""Parses Slurm's time limits, and decides how long before the limit a run is stopped."""

import re

_UNITS_WITHOUT_DAYS = {1: (60,), 2: (60, 1), 3: (3600, 60, 1)}


def parse_duration(text: str) -> int | None:
    """Return seconds, or None for no limit. Raises ValueError."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text)
    if not match:
        raise ValueError(f"{text!r} is not a Slurm time")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] else _UNITS_WITHOUT_DAYS[len(parts)]
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return int(match[1] or 0) * 86400 + seconds or None


def warning_seconds(warn_before: float | None, limit: int | None) -> float:
    """Return how long before the time limit the graceful stop begins."""
    if warn_before is not None:
        return warn_before
    return min(120, limit / 4) if limit else 120
