"""Times `psboot report` on a week of samples from 64 GPUs, and `psboot logs` on a 1 GB log."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time

from benchmarks.common import show, target
from psboot.plan.tasks import Task
from psboot.protocol import events
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings

_WEEK = 7 * 86400
_NODES = tuple(f"gpu{rank:02}" for rank in range(8))
_GPUS = tuple("01234567")


def _write_events(folder: RunFolder) -> None:
    launcher = events.Process("login", 1, 0)
    tasks = tuple(Task("worker", n, _NODES[n // 8], n // 8, n % 8) for n in range(64))
    start: list[events.Event] = [
        events.Launched(_NODES, "", "", 0, launcher),
        *(events.NodeJoined(node, len(_GPUS)) for node in _NODES),
        events.AttemptStarted(0, tasks),
        *(events.TaskStarted(task.name, 0, 1) for task in tasks),
    ]
    records = [
        events.Record(1, "", events.Submitted("s", launcher)),
        *(events.Record(1, "s.0", event) for event in start),
        events.Record(_WEEK, "", events.Ended("succeeded")),
    ]
    with open(folder.events, "wb") as file:
        file.writelines(record.line() for record in records)


def _write_samples(folder: RunFolder) -> None:
    rng = random.Random(0)  # Noise is the worst case for the size of the plots.
    for node in _NODES:
        with open(folder.samples(node), "w", encoding="ascii") as file:
            for second in range(1, _WEEK, 10):
                for gpu in _GPUS:
                    use, memory = rng.randrange(101), rng.randrange(2**36)
                    place = {"time": second, "uuid": f"GPU-{node}-{gpu}", "gpu": gpu, "task": "w"}
                    rest = {"memory_total": 2**36, "power": 300.5, "temperature": 60}
                    sample = {**place, "utilization": use, "memory_used": memory, **rest}
                    file.write(json.dumps(sample) + "\n")


def _write_log(folder: RunFolder) -> None:
    line = b"step 1: loss 0.5, and a byte that is not UTF-8: \xff".ljust(99) + b"\n"
    with open(folder.task_log("worker-0"), "wb") as file:
        file.writelines([line * 10_000] * 1000)


def _seconds(folder: RunFolder, verb: str, *flags: str) -> str:
    began = time.monotonic()
    argv = [sys.executable, "-m", "psboot", verb, folder.path, *flags]
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return f"{time.monotonic() - began:.2f}"


def main() -> None:
    with tempfile.TemporaryDirectory() as run_dir:
        folder = RunFolder(run_dir)
        folder.create()
        folder.write_settings(Settings("week", run_dir, num_nodes=len(_NODES)))
        for write in (_write_events, _write_samples, _write_log):
            write(folder)
        commands = (("report",), ("logs", "--tail=100"), ("logs",), ("logs", "--all"))
        show(*([f"{' '.join(words)} (s)", _seconds(folder, *words)] for words in commands))
        show(target("report.html, MB", os.path.getsize(folder.report) / 1e6, 5))


if __name__ == "__main__":
    main()
