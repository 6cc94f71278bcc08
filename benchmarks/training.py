"""The synchronous reference trainer, 8 workers and a ps: psboot beside plain srun."""

import argparse
import re
import time
from collections import defaultdict

from benchmarks.common import PROGRAMS, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Background, Host, wait_for

_TRAINER = ("--synchronous", "--max_steps=100000", "--save_steps=100000")
_FROM_STEP, _TO_STEP = 50, 550


def _time_of(run: Background, pattern: str) -> float:
    wait_for(lambda: re.search(pattern, run.text, re.DOTALL), 300)
    return time.time()


def _start_and_speed(run: Background, began: float) -> dict[str, float]:
    first, warm, last = (_time_of(run, f"step {step}:") for step in (1, _FROM_STEP, _TO_STEP))
    return {"first": first - began, "speed": (_TO_STEP - _FROM_STEP) / (last - warm)}


def _plain(host: Host) -> dict[str, float]:
    srun = ("srun", "--nodes=4", "--ntasks-per-node=1", "--gres=gpu:2", "--kill-on-bad-exit")
    began = time.time()
    run = host.start(*srun, "sh", PROGRAMS / "plain_cluster.sh", *_TRAINER)
    figures = _start_and_speed(run, began)
    # Plain processes recover by starting again; noticing and ending them is not charged.
    return {**figures, "again": figures["first"]}


def _psboot(host: Host) -> dict[str, float]:
    began = time.time()
    run = host.launch("--num_nodes=4", "--max_restarts=1", *_TRAINER)
    figures = _start_and_speed(run, began)
    victim = host.process(host.view().tasks["worker-5"].pid)
    killed = time.time()
    victim.kill()
    return {**figures, "again": _time_of(run, r"resuming from.*step \d+:") - killed}


def main(rounds: int) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    ways = {"srun": _plain, "psboot": _psboot}
    with lab("2,2,2,2") as cluster:
        with fresh_host(cluster) as host:
            host.run("python", "-c", "import psboot.reference.imports")  # Warms the file cache.
        for turn in range(rounds):
            for tool in sorted(ways, reverse=bool(turn % 2)):
                with fresh_host(cluster) as host:
                    for name, value in ways[tool](host).items():
                        figures[name][tool].append(value)
    names = ("first", "again", "speed")
    show(
        [f"median of {rounds}", "first step (s)", "kill to next step (s)", "steps per second"],
        *([tool, *(spread(figures[name][tool]) for name in names)] for tool in ways),
    )
    first, again, speed = (ratio(figures[n]["psboot"], figures[n]["srun"]) for n in names)
    show(
        target("first step, to plain srun's", first, 0.7),
        target("kill to next step, to plain srun's", again, 0.15),
        target("steps per second, to plain srun's", speed, 0.98, at_least=True),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args().rounds)
