"""Compares `psboot.Executor` with submitit, from a program's first line to its last result.

Both map a sleep over 8 GPUs. submitit runs a job for each chunk of consecutive inputs, so the first
round tries several numbers of chunks, and the other rounds use the best.
"""

import argparse
import json
import random
import statistics
import sys

from benchmarks.common import PROGRAMS, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Cluster

_SLOTS = 8
_SHORT, _UNEVEN = "2,000 calls of 10 ms", "200 calls of 0.05 to 2 s"
_CHUNK_COUNTS = {_SHORT: (8, 16), _UNEVEN: (16, 25, 40)}


def _uneven_seconds() -> list[float]:
    """Return 200 lengths, with the 40 long ones in a row in the middle."""
    draw = random.Random(0).uniform
    short, long = [draw(0.05, 0.2) for _ in range(160)], [draw(1, 2) for _ in range(40)]
    return [*short[:80], *long, *short[80:]]


def _seconds(cluster: Cluster, inputs: list[float], *tool: object) -> float:
    with fresh_host(cluster) as host:
        (host.folder / "seconds.json").write_text(json.dumps(inputs))
        result = host.run("python", PROGRAMS / "mapping.py", *tool)
    if result.code:
        sys.exit(result.text)
    return float(result.text.split()[-1])


def main(rounds: int) -> None:
    loads = {_SHORT: [0.01] * 2000, _UNEVEN: _uneven_seconds()}
    ours: dict[str, list[float]] = {}
    theirs: dict[str, list[float]] = {}
    rows = [[f"median of {rounds}", "ideal (s)", "psboot (s)", "submitit (s)", "its chunks: s"]]
    with lab("2,2,2,2") as cluster:
        for tool in (["psboot"], ["submitit", "1"]):  # This warms the file cache.
            _seconds(cluster, [0], *tool)
        for name, inputs in loads.items():
            tried = {n: _seconds(cluster, inputs, "submitit", n) for n in _CHUNK_COUNTS[name]}
            best = min(tried, key=tried.__getitem__)
            ours[name], theirs[name] = [_seconds(cluster, inputs, "psboot")], [tried[best]]
            for _ in range(rounds - 1):
                theirs[name].append(_seconds(cluster, inputs, "submitit", best))
                ours[name].append(_seconds(cluster, inputs, "psboot"))
            chunks = ", ".join(f"{count}: {seconds:.1f}" for count, seconds in tried.items())
            ideal = f"{sum(inputs) / _SLOTS:.2f}"
            rows.append([name, ideal, spread(ours[name]), spread(theirs[name]), chunks])
    show(*rows)
    to_ideal = statistics.median(ours[_UNEVEN]) / (sum(loads[_UNEVEN]) / _SLOTS)
    show(
        target("short calls, to submitit's", ratio(ours[_SHORT], theirs[_SHORT]), 0.8),
        target("uneven calls, to submitit's", ratio(ours[_UNEVEN], theirs[_UNEVEN]), 0.6),
        target("or else, to the ideal", to_ideal, 1.15),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args().rounds)
