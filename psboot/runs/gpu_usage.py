"""Reading a run's GPU samples, and summarising them for the report."""

import bisect
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from psboot.protocol.events import IDLE_BELOW_PERCENT, GpuUse
from psboot.runs.folder import RunFolder
from psboot.runs.tail import last_lines
from psboot.runs.view import RunView

_REREAD_SECONDS = 2


def sampled_nodes(folder: RunFolder) -> list[str]:
    names = os.listdir(folder.gpu) if os.path.isdir(folder.gpu) else []
    return sorted(name.removesuffix(".jsonl") for name in names if name.endswith(".jsonl"))


def parse_samples(lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Yield the samples, skipping lines that were only partly written."""
    decode = json.JSONDecoder().raw_decode
    for line in lines:
        try:
            sample = decode(line)[0]
        except (ValueError, RecursionError):
            continue
        if isinstance(sample, dict) and "time" in sample:
            yield sample


def latest_use(folder: RunFolder, node: str, gpus: int) -> list[GpuUse]:
    """Return the latest sample of each of a node's `gpus` GPUs."""
    return [
        GpuUse(
            node,
            str(sample.get("gpu", position)),
            sample.get("task"),
            sample.get("utilization"),
            sample.get("memory_used"),
            sample.get("memory_total"),
            lost=bool(sample.get("lost")),
        )
        for position, sample in enumerate(parse_samples(last_lines(folder.samples(node), gpus)))
    ]


BINS = 400


class CardUsage(Struct):
    """One GPU's samples, grouped into time bins."""

    name: str
    utilization_sums: dict[int, float] = {}
    utilization_counts: dict[int, int] = {}
    peak_memory: dict[int, float] = {}
    # The time of the last sample, if the GPU was busy then.
    busy_since: float | None = None


class Usage:
    """A run's GPU-hours, and each GPU's mean use and peak memory in each time bin."""

    def __init__(self, folder: RunFolder, view: RunView, interval: float) -> None:
        launches = view.launches
        self.start = launches[0].started if launches else 0.0
        self.end = launches[-1].last_seen if launches else 0.0
        self.cards: list[CardUsage] = []
        self._ends = [launch.last_seen for launch in launches]
        self._busy_seconds = 0.0
        self.bin_seconds = max((self.end - self.start) / BINS, interval)
        self.held_hours = _held_seconds(view) / 3600
        for node in sampled_nodes(folder) if launches else ():
            self._read(folder, node)
        self.idle_hours = max(0, self.held_hours - self._busy_seconds / 3600)

    def _read(self, folder: RunFolder, node: str) -> None:
        cards: dict[object, CardUsage] = {}
        with open(folder.samples(node), encoding="utf-8", errors="replace") as lines:
            for sample in parse_samples(lines):
                key = sample.get("uuid") or sample.get("gpu")
                if key not in cards:
                    cards[key] = CardUsage(f"{node}:{sample.get('gpu', len(cards))}")
                self._add(cards[key], sample)
        for card in cards.values():
            self._close_busy_span(card, self.end)
        self.cards += cards.values()

    def _add(self, card: CardUsage, sample: dict[str, Any]) -> None:
        time, use, memory = sample["time"], sample.get("utilization"), sample.get("memory_used")
        self._close_busy_span(card, time)
        # If the driver reports no utilization, a GPU with a task counts as busy.
        is_busy = sample.get("task") if use is None else use >= IDLE_BELOW_PERCENT
        card.busy_since = time if is_busy else None
        # Round, so that samples taken once per bin do not jitter across the bin edges.
        bin_index = round((time - self.start) / self.bin_seconds)
        if use is not None:
            card.utilization_sums[bin_index] = card.utilization_sums.get(bin_index, 0) + use
            card.utilization_counts[bin_index] = card.utilization_counts.get(bin_index, 0) + 1
        if memory is not None and memory > card.peak_memory.get(bin_index, -1):
            card.peak_memory[bin_index] = memory

    def _close_busy_span(self, card: CardUsage, time: float) -> None:
        """Count a busy GPU's time from its last sample up to `time`, or to the launch's end."""
        if card.busy_since is not None:
            launch = bisect.bisect_left(self._ends, card.busy_since)
            if launch < len(self._ends):
                self._busy_seconds += max(0, min(time, self._ends[launch]) - card.busy_since)


def training_share(view: RunView, repeated: Mapping[int, float]) -> float | None:
    """Return the share of held GPU time in which a worker was past its start-up, if any was held.

    `repeated` has each attempt's seconds that do not count, since their steps were made again.
    """
    spans: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for task in view.history:
        if task.started and task.task.gpus and view.launches:
            began = task.started + ((task.vitals and task.vitals.quiet_seconds) or 0)
            ended = (task.ended or view.launches[-1].last_seen) - repeated.get(task.attempt, 0)
            for gpu in task.task.gpus:
                spans.setdefault((task.task.node, gpu), []).append((began, ended))
    training = 0.0
    for own in spans.values():
        covered = 0.0  # Tasks may share a GPU.
        for began, ended in sorted(own):
            training += max(0, ended - max(began, covered))
            covered = max(covered, ended)
    return min(1, training / held) if (held := _held_seconds(view)) else None


def _held_seconds(view: RunView) -> float:
    return sum(
        sum(launch.gpu_counts.values()) * (launch.last_seen - launch.started)
        for launch in view.launches
    )


class GpuUseReader:
    """Keeps a view's GPU use current from the sample files, since the event log does not."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._next_time = folder, 0.0

    def update(self, view: RunView) -> None:
        if view.launch and time.monotonic() > self._next_time:
            self._next_time = time.monotonic() + _REREAD_SECONDS
            for node, count in view.launch.gpu_counts.items():
                for use in latest_use(self._folder, node, count):
                    view.launch.gpus[node, use.gpu] = use
