"""Helpers for all benchmarks: starting a lab, and printing figures."""

import compileall
import contextlib
import functools
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from psboot.display.tables import table
from tests.lab import hosts

PROGRAMS = Path(__file__).parent / "programs"


@functools.cache
def _compile() -> None:
    for package in ("psboot", "train", "flags"):  # pip has compiled the other launchers.
        compileall.compile_dir(hosts.REPOSITORY / package, quiet=1)


@contextlib.contextmanager
def lab(gpus: str, *options: str) -> Iterator[hosts.Cluster]:
    if reason := hosts.why_no_cluster():
        sys.exit(f"Cannot run this benchmark: {reason}.")
    _compile()
    with hosts.cluster(gpus, *options) as cluster:
        yield cluster


@contextlib.contextmanager
def fresh_host(cluster: hosts.Cluster) -> Iterator[hosts.Host]:
    """Yield an empty folder on the login host, once the last job has left the queue."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(hosts.Host(Path(folder), cluster)) as host,
    ):
        hosts.wait_for(lambda: not host.queue(), every=0.1)
        yield host


def cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time of the process's live threads, to the nanosecond."""
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Return the median and the range."""
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratio(measured: Sequence[float], baseline: Sequence[float]) -> float:
    return statistics.median(measured) / statistics.median(baseline)


def target(name: str, value: float, limit: float, *, at_least: bool = False) -> list[str]:
    holds = value >= limit if at_least else value <= limit
    bound = f"at {'least' if at_least else 'most'} {limit:g}"
    return [name, f"{value:.3f}", bound, "holds" if holds else "MISSED"]


def show(*rows: Sequence[object]) -> None:
    print("\n".join(table(rows)), end="\n\n", flush=True)
