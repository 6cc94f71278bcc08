"""Measures what watching a training costs: under a flood of output, and over a month."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.common import cpu_seconds, ratio, show, spread, target
from psboot.protocol.events import Progress
from psboot.runs.metrics import MetricsLog
from tests.lab.hosts import Host, pid_namespace, wait_for

_SECONDS, _ROUNDS, _MONTH = 10, 9, 30 * 24 * 3600
_FLOOD = """
began, step = time.monotonic(), 0
mark("up")
while True:
    step += 1
    os.write(1, f"step {step} loss 0.25 | {'x' * 70}\\n".encode() * 5000)
    time.sleep(max(0, began + step / 100 - time.monotonic()))
"""


def _flood(host: Host) -> tuple[float, float]:
    """Return the megabytes a second that reach the log, and the agent's share of a core."""
    run = host.launch(
        "--framework=plain", "--num_nodes=2", *host.probe(f"TASK or forever(){_FLOOD}")
    )
    host.wait_for_marks("up", 1)
    agent, log = host.agents()["local1"], host.path("logs", "worker-1.log")
    time.sleep(2)
    size, used = log.stat().st_size, cpu_seconds(agent)
    time.sleep(_SECONDS)
    size, used = log.stat().st_size - size, cpu_seconds(agent) - used
    host.psboot("cancel", "x")
    run.wait()
    shutil.rmtree(host.path())
    return size / 1e6 / _SECONDS, used / _SECONDS


def _month(host: Host) -> tuple[int, dict[str, list[float]]]:
    """Return the size of a month's metrics, and the times of `status` with and without them."""
    for name in ("new", "month"):
        host.launch("--framework=plain", "--", "echo", "step 1 loss 1", name=name).wait()
    wait_for(host.path("metrics.jsonl", name="month").exists)
    path = str(host.path("metrics.jsonl", name="month"))
    log = MetricsLog(path)
    for second in range(_MONTH):
        log.add(Progress("worker-0", 0, 10 * second, 0, {"loss": 1 / 3, "lr": 3e-4}, second))
    # The event log gets about 10 samples in each job of four hours.
    events = host.path("meta", "events.jsonl", name="month")
    lines = events.read_text().splitlines(keepends=True)
    copies = (line * (10 * 180 if '"Progress"' in line else 1) for line in lines)
    events.write_text("".join(copies))
    seconds: dict[str, list[float]] = {"new": [], "month": []}
    for name in list(seconds) * _ROUNDS:
        began = time.monotonic()
        host.psboot("status", name)
        seconds[name].append(time.monotonic() - began)
    return os.path.getsize(path), seconds


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        pid_namespace() as namespace,
        contextlib.closing(Host(Path(folder), namespace=namespace)) as host,
    ):
        (megabytes, share), (size, seconds) = _flood(host), _month(host)
    show(["status", "seconds"], *([name, spread(times)] for name, times in seconds.items()))
    show(
        target("output copied, MB a second", megabytes, 45, at_least=True),
        target("the agent's share of a core meanwhile", share, 0.05),
        target("a month's metrics.jsonl, MB", size / 1e6, 20),
        target("status after a month, to a new run's", ratio(seconds["month"], seconds["new"]), 2),
    )


if __name__ == "__main__":
    main()
