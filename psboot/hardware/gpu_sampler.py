"""Samples one node's GPUs, appends the readings to its GPU log and reports their use."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from psboot.base.text import size
from psboot.hardware.gpus import Card
from psboot.protocol.events import GpuReport, GpuUse, Note

_READABLE_LINE_SECONDS = 60


class GpuSampler:
    """Samples in a separate thread, so that neither the driver nor the disk stalls the agent."""

    def __init__(
        self,
        node: str,
        cards: Sequence[Card],
        path: str,
        report: Callable[[GpuReport | Note], object],
    ) -> None:
        self.sampled_once = threading.Event()
        self._cards = cards
        self._path = path
        self._report = report
        self._uses = {card.entry: GpuUse(node, card.entry) for card in cards}
        self._utilizations = {card.entry: [0, 0] for card in cards}
        self._tasks: dict[str, tuple[str, ...]] = {}
        self.has_started = False

    def assign(self, task: str, gpus: tuple[str, ...]) -> None:
        self._tasks[task] = gpus
        was_sampled_free = any(self._uses[gpu].task is None for gpu in gpus) and self.has_started
        for gpu in gpus:
            self._uses[gpu].task = task
        # Report at once, or a run that ends before the next sample would list the GPU as idle.
        if was_sampled_free:
            self._send_report()

    def unassign(self, task: str) -> None:
        self._tasks.pop(task, None)

    def start(self, interval: float, report_interval: float) -> None:
        if not self._cards:
            self.sampled_once.set()
        elif not self.has_started:
            self.has_started = True
            threading.Thread(
                target=self._run, args=(interval, report_interval), daemon=True
            ).start()

    def _run(self, interval: float, report_interval: float) -> None:
        due = next_line = next_report = time.monotonic()
        while True:
            samples = [self._sample(card) for card in self._cards]
            if due >= next_report:
                next_report = due + report_interval
                self._send_report()
            # A failed write of the GPU log must not end the run.
            with contextlib.suppress(OSError):
                with open(self._path, "a", encoding="utf-8") as file:
                    file.write("".join(json.dumps(sample) + "\n" for sample in samples))
                if due >= next_line:
                    next_line = due + _READABLE_LINE_SECONDS
                    print(
                        time.strftime("%F %T"), "; ".join(map(_describe_use, self._uses.values()))
                    )
            self.sampled_once.set()
            due = max(due + interval, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))

    def _send_report(self) -> None:
        self._report(GpuReport(tuple(replace(use) for use in self._uses.values())))

    def _sample(self, card: Card) -> dict[str, Any]:
        reading, use = card.read(), self._uses[card.entry]
        tasks = ",".join(task for task, gpus in self._tasks.copy().items() if card.entry in gpus)
        use.task = tasks or use.task
        use.samples += 1
        if reading["lost"] and not use.lost:
            use.lost = True
            self._report(Note(f"GPU {use.gpu} of {use.node} is lost: it has fallen off the bus"))
        use.utilization = reading["utilization"]
        use.memory_used, use.memory_total = reading["memory_used"], reading["memory_total"]
        if use.memory_used is not None:
            use.peak_memory = max(use.peak_memory or 0, use.memory_used)
        if use.utilization is not None:
            total, count = self._utilizations[card.entry]
            self._utilizations[card.entry] = [total + use.utilization, count + 1]
            use.mean_utilization = round((total + use.utilization) / (count + 1), 2)
        labels = {"uuid": card.uuid, "gpu": card.entry, "task": tasks or None}
        return {"time": round(time.time(), 3), **labels, **reading}


def _describe_use(use: GpuUse) -> str:
    if use.lost:
        return f"GPU {use.gpu} ({use.task or 'no task'}): lost"
    busy = "?" if use.utilization is None else f"{use.utilization}%"
    memory = "?" if use.memory_used is None else size(use.memory_used)
    return f"GPU {use.gpu} ({use.task or 'no task'}): {busy} busy, {memory}"
