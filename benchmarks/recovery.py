"""What a killed worker and a lost node cost the asynchronous reference trainer."""

import argparse
import itertools
import time
from collections import defaultdict

from benchmarks.common import PROGRAMS, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Host, wait_for

_TRAINER = (
    "--",
    "python",
    PROGRAMS / "timed_reference.py",
    "--max_steps=9999999",
    "--save_steps=9999999",
)
_WARM = "--preload=psboot.reference.imports"
_WINDOW = 5
_HEALTH = """
import time
from psboot.hardware.gpus import Card
from psboot.hardware.health import Health
cards = [Card(str(n)) for n in range(8)]
began = time.perf_counter()
Health("node", cards).read()
print(1000 * (time.perf_counter() - began))
"""


def _steps(host: Host, worker: int, attempt: int = 0, restarts: int = 0) -> list[tuple[float, int]]:
    path = host.folder / f"steps-{worker}-{attempt}-{restarts}"
    rows = (line.split() for line in path.read_text().split("\n")[:-1]) if path.exists() else ()
    return [(float(at), int(step)) for at, step in rows]


def _first_step(host: Host, worker: int, attempt: int = 0, restarts: int = 0) -> float:
    return wait_for(lambda: _steps(host, worker, attempt, restarts), 300, every=0.1)[0][0]


def _kill_one_of_eight(host: Host, pause: float, *flags: str) -> dict[str, float]:
    began = time.time()
    host.launch(
        "--num_nodes=4", "--max_worker_restarts=1", *flags, *_TRAINER, STEP_SECONDS=str(pause)
    )
    start = max(_first_step(host, worker) for worker in range(8)) - began
    victim = host.process(host.view().tasks["worker-5"].pid)
    time.sleep(_WINDOW + 1)
    killed = time.time()
    victim.kill()
    time.sleep(_WINDOW)
    back = _first_step(host, 5, restarts=1) - killed
    others = [_steps(host, worker) for worker in range(8) if worker != 5]
    times = [at - killed for steps in others for at, _ in steps]
    kept = sum(0 < at <= _WINDOW for at in times) / sum(-_WINDOW < at <= 0 for at in times)
    rolled_back = sum(b[1] <= a[1] for steps in others for a, b in itertools.pairwise(steps))
    return {"start": start, "back": back, "kept": kept, "rolled back": rolled_back}


def _lose_a_node(host: Host, flag: str) -> float:
    flags = ("--num_nodes=2", "--gres=gpu:1", "--detach", _WARM, flag)
    host.launch(*flags, *_TRAINER, STEP_SECONDS="0").wait()
    _first_step(host, 1)
    node, down = host.view().tasks["worker-1"].task.node, time.time()
    host.set_down(node)
    seconds = _first_step(host, 1, attempt=1) - down
    host.run("scontrol", "update", f"NodeName={node}", "State=RESUME")
    return seconds


def main(rounds: int, pause: float) -> None:
    figures: dict[str, list[float]] = defaultdict(list)
    with lab("2,2,2,2") as cluster:
        for way, flags in [("warm", (_WARM,)), ("cold", ("--preload=",))] * rounds:
            with fresh_host(cluster) as host:
                for name, value in _kill_one_of_eight(host, pause, *flags).items():
                    figures[f"{way} {name}"].append(value)
                figures["health"].append(
                    float(host.run("python", "-c", _HEALTH, FAKE_NVML_COUNT="8").text)
                )
    for way, flag in [("spare", "--spare_nodes=1"), ("requeue", "--max_requeues=1")] * rounds:
        with lab("1,1,1") as cluster, fresh_host(cluster) as host:
            figures[way].append(_lose_a_node(host, flag))
    rows = {
        "a cold start, to every worker's first step (s)": "cold start",
        "kill to the replacement's first step, cold (s)": "cold back",
        "kill to the replacement's first step, preloaded (s)": "warm back",
        "the others' step rate after the kill, cold": "cold kept",
        "the others' step rate after the kill, preloaded": "warm kept",
        "node DOWN to the next step, by requeue (s)": "requeue",
        "node DOWN to the next step, on a spare (s)": "spare",
    }
    show(
        [f"median of {rounds}", ""],
        *([label, spread(figures[name])] for label, name in rows.items()),
    )
    show(
        target(
            "the others' step rate after a kill, least",
            min(figures["warm kept"] + figures["cold kept"]),
            0.9,
            at_least=True,
        ),
        target(
            "steps rolled back", sum(figures["warm rolled back"] + figures["cold rolled back"]), 0
        ),
        target(
            "preloaded replacement, to a cold start",
            ratio(figures["warm back"], figures["cold start"]),
            0.1,
        ),
        target(
            "preloaded replacement, to a cold one",
            ratio(figures["warm back"], figures["cold back"]),
            0.1,
        ),
        target("spare, to requeue", ratio(figures["spare"], figures["requeue"]), 0.5),
        target("health check of 8 stand-in cards, slowest, ms", max(figures["health"]), 50),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--step_seconds",
        type=float,
        default=0.2,
        help="a wait in each step, as for a GPU; without it the replacement takes the others' cores",
    )
    arguments = parser.parse_args()
    main(arguments.rounds, arguments.step_seconds)
