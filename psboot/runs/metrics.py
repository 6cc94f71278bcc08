"""Writes and reads metrics.jsonl, which gets the fewer samples the larger it is."""

import contextlib
import itertools
import json
import os
from typing import Any

from psboot.protocol.events import Progress
from psboot.runs.folder import is_metrics_log
from psboot.runs.gpu_usage import parse_samples

# The pause after a line is its length times the file's size over this, which makes 12 MB a month.
_THINNING = 25e6
_OWN_KEYS = ("time", "attempt", "step")


class MetricsLog:
    """The file of one run or trial. It leaves a file alone that the trainer writes to."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._size: int | None = None
        self._next_time, self._attempt = 0.0, -1
        self._last_line = b""

    def add(self, progress: Progress) -> None:
        """Append a sample, if one is due. The first and the last of an attempt always are. Blocks."""
        is_due = progress.is_last or progress.attempt != self._attempt
        if progress.is_guess or not (is_due or progress.time >= self._next_time):
            return
        sample = {key: getattr(progress, key) for key in _OWN_KEYS}
        sample |= {name: value for name, value in progress.metrics.items() if name not in sample}
        line = json.dumps(sample).encode() + b"\n"
        with contextlib.suppress(OSError):
            if line != self._last_line and self._is_ours():
                with open(self._path, "ab", buffering=0) as file:
                    file.write(line)
                    self._size = file.tell()
        self._next_time = progress.time + len(line) * (self._size or 0) / _THINNING
        self._attempt, self._last_line = progress.attempt, line

    def _is_ours(self) -> bool:
        if not os.path.lexists(self._path):
            return True
        if self._size is None:
            return is_metrics_log(self._path)
        return os.path.getsize(self._path) == self._size


def read_metrics(path: str) -> list[dict[str, Any]]:
    if not is_metrics_log(path):
        return []
    with open(path, encoding="utf-8", errors="replace") as lines:
        return [sample for sample in parse_samples(lines) if "attempt" in sample]


def curves_of(samples: list[dict[str, Any]]) -> dict[str, list[tuple[float, float]]]:
    """Return the times and values of the step and of each metric, with the loss first."""
    curves: dict[str, list[tuple[float, float]]] = {"loss": [], "step": []}
    for sample in samples:
        for name in (name for name in sample if name not in ("time", "attempt")):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                point = float(sample["time"]), float(sample[name])
                curves.setdefault(name, []).append(point)
    return {name: points for name, points in curves.items() if points}


def repeated_seconds(samples: list[dict[str, Any]]) -> dict[int, float]:
    """Return, by attempt, the seconds that it spent on steps which the next one made again."""
    by_attempt: dict[int, list[dict[str, Any]]] = {}
    for sample in samples:
        if isinstance(sample.get("step"), int):
            by_attempt.setdefault(sample["attempt"], []).append(sample)
    seconds = {}
    for own, (again, *_) in itertools.pairwise(by_attempt.values()):
        first, last = own[0], own[-1]
        if (steps := last["step"] - first["step"]) > 0 and not _only_counts_again(
            first, last, again
        ):
            share = min(1, max(0, last["step"] - again["step"]) / steps)
            seconds[first["attempt"]] = share * (last["time"] - first["time"])
    return seconds


def _only_counts_again(first: dict[str, Any], last: dict[str, Any], again: dict[str, Any]) -> bool:
    """Tell whether a counter has begun again while the loss has carried on."""
    began, ended, resumed = (float(s.get("loss", "nan")) for s in (first, last, again))
    return bool(again["step"] <= first["step"] and abs(resumed - ended) < abs(resumed - began))
