"""Measures what watching a training costs: under a flood of output, and over a month."""

import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import cpu_seconds, ratio, show, spread, target
from psboot.protocol.events import Progress
from psboot.runs.metrics import MetricsLog
from tests.lab.hosts import Host, pid_namespace, pids_named, wait_for

_SECONDS, _FLOOD_ROUNDS, _ROUNDS, _MONTH = 4, 5, 9, 30 * 24 * 3600
_FLOOD = """
began, step = time.monotonic(), 0
while True:
    step += 1
    os.write(1, f"step {step} loss 0.25 | {'x' * 70}\\n".encode() * 5500)
    time.sleep(max(0, began + step / 100 - time.monotonic()))
"""


def _flood(host: Host) -> tuple[float, float]:
    """Return the megabytes a second that reach the log, and the agent's share of a core."""
    trainer = host.probe(f"TASK or forever()\nmark('up'){_FLOOD}")
    run = host.launch("--framework=plain", "--num_nodes=2", *trainer)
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


def _plain_copy(host: Host) -> float:
    """Return the share of a core that `cat` needs to copy the same flood to a file."""
    run = host.start("sh", "-c", 'python -c "$0" | cat >copy.log', f"import os, time{_FLOOD}")
    wait_for((host.folder / "copy.log").exists)
    time.sleep(2)
    (cat,) = map(psutil.Process, pids_named(host.processes(), "cat"))
    used = cpu_seconds(cat)
    time.sleep(_SECONDS)
    used = cpu_seconds(cat) - used
    cat.kill()
    run.wait()
    (host.folder / "copy.log").unlink()
    return used / _SECONDS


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
        floods = [(*_flood(host), _plain_copy(host)) for _ in range(_FLOOD_ROUNDS)]
        size, seconds = _month(host)
    megabytes, shares, plain_shares = zip(*floods, strict=True)
    show(
        ["copier", "share of a core"],
        ["agent", spread(shares, 3)],
        ["cat", spread(plain_shares, 3)],
    )
    show(["status", "seconds"], *([name, spread(times)] for name, times in seconds.items()))
    show(
        target("output copied, MB a second", statistics.median(megabytes), 45, at_least=True),
        target("the agent's share of a core meanwhile", statistics.median(shares), 0.05),
        target("a month's metrics.jsonl, MB", size / 1e6, 20),
        target("status after a month, to a new run's", ratio(seconds["month"], seconds["new"]), 2),
    )


if __name__ == "__main__":
    main()
