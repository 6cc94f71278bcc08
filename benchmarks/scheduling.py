"""Measures how long the chief waits at the gate, and how busy a sweep keeps its slots."""

import itertools
import random

from benchmarks.common import fresh_host, lab, show, spread, target
from tests.lab.hosts import Host

_ATTEMPTS = 6
_BECOME_READY = {
    "server": "server = tf.distribute.Server(spec, ROLE, TASK)",
    "log:^up$": "print('up')",
    "notify": "client.ready()",
}
# The chief fails at once, so that each restart goes through the gate again.
_GATE = """
mark(f"started{{ATTEMPT}}")
if NAME == "worker-0":
    os._exit(1)
import random
import tensorflow as tf
from psboot import client
spec = json.loads(os.environ["TF_CONFIG"])["cluster"]
if NAME == "worker-3":
    await_marks(f"ready{{ATTEMPT}}", 3)
    time.sleep(random.Random(ATTEMPT).uniform(0.2, 0.5))
mark(f"ready{{ATTEMPT}}")
{become_ready}
forever()
"""
_TRIAL = """
began = time.time()
time.sleep(float(sys.argv[1]))
NAME = os.path.basename(os.environ["PSBOOT_TRAIN_DIR"]) + NAME
mark("busy", [began, time.time()])
"""


def _gate_seconds(host: Host, mode: str) -> list[float]:
    probe = host.probe(_GATE.format(become_ready=_BECOME_READY[mode]))
    flags = ("--synchronous", f"--ready={mode}", f"--max_restarts={_ATTEMPTS - 1}")
    host.launch("--num_nodes=2", "--preload=tensorflow", *flags, *probe).wait()
    return [
        host.marks(f"started{attempt}")["worker-0"] - host.marks(f"ready{attempt}")["worker-3"]
        for attempt in range(_ATTEMPTS)
    ]


def _busy_share(host: Host, seed: int, workers: int) -> float:
    """Return the share of slot time spent inside trials, until the last trial has begun."""
    lengths = random.Random(seed).sample(range(500, 4001), 64 // workers)
    grid = "--sweep=seconds=" + ",".join(str(length / 1000) for length in lengths)
    flags = ("--framework=plain", f"--workers_per_trial={workers}") if workers > 1 else ()
    host.launch("--num_nodes=4", grid, *flags, *host.probe(_TRIAL), "{psboot.sweep.seconds}").wait()
    spans = list(host.marks("busy").values())
    if len(spans) != 64:
        raise RuntimeError(f"only {len(spans)} trials ran")
    first, last = min(began for began, _ in spans), max(began for began, _ in spans)
    return float(sum(min(ended, last) - began for began, ended in spans) / (8 * (last - first)))


def main() -> None:
    gates: dict[str, list[float]] = {}
    shares: dict[int, list[float]] = {1: [], 2: []}
    with lab("2,2,2,2") as cluster:
        for mode in _BECOME_READY:
            with fresh_host(cluster) as host:
                gates[mode] = _gate_seconds(host, mode)
        for seed, workers in itertools.product(range(3), shares):
            with fresh_host(cluster) as host:
                shares[workers].append(100 * _busy_share(host, seed, workers))
    show(
        *([f"gate, --ready={mode} (s)", spread(seconds, 3)] for mode, seconds in gates.items()),
        *(
            [f"slots busy, trials of {n} (%)", spread(percents, 1)]
            for n, percents in shares.items()
        ),
    )
    show(
        target("slowest gate, s", max(map(max, gates.values())), 0.5),
        target("quickest gate, s", min(map(min, gates.values())), 0, at_least=True),
        target("least busy sweep, %", min(map(min, shares.values())), 95, at_least=True),
    )


if __name__ == "__main__":
    main()
