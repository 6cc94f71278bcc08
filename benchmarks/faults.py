"""Injects seeded faults into real runs, each in a fresh lab, and checks how the runs end."""

import argparse
import contextlib
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import psutil
from msgspec.structs import asdict

from benchmarks.chain_faults import CHAIN_KINDS, has_two_writers
from benchmarks.chain_faults import TRAINER as SAVING_TRAINER
from benchmarks.common import fresh_host, lab, show
from benchmarks.fault_kinds import KINDS as FAILURE_KINDS
from benchmarks.fault_kinds import MOMENTS, NODE_TIMEOUT, NODES, WORKERS, Expected, Kind, LiveRun
from benchmarks.recovery_faults import RECOVERY_KINDS
from psboot.runs.view import LIVE_STATES
from tests.lab.hosts import PREEMPTION, Cluster, Host, wait_for

KINDS = FAILURE_KINDS | RECOVERY_KINDS | CHAIN_KINDS
_BEGINNING = """
import atexit, socket, subprocess
from psboot import client

def stuck(*_):
    time.sleep(1000)

def raise_slowly(*_):
    atexit.register(lambda: (ps.close(), stuck()))
    1 / 0
for offset, handler in enumerate([lambda *_: 1 / 0, stuck, raise_slowly, lambda *_: sys.exit(0)]):
    signal.signal(signal.SIGRTMIN + offset, handler)
for number in (signal.SIGUSR1, signal.SIGUSR2) if ROLE == "worker" else ():
    signal.signal(number, lambda *_: mark("warned"))
mark("up", os.getpid())
subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 1000"], start_new_session=True)
"""
_INDEPENDENT = """
if ROLE != "worker":
    forever() if ROLE == "ps" else await_file("finish") or sys.exit()
while not os.path.exists("finish"):
    print("step")
    time.sleep(0.1)
"""
# Workers step together through the ps, so one that is gone blocks or breaks all the others.
_LOCKSTEP = """
host, port = json.loads(os.environ["TF_CONFIG"])["cluster"]["ps"][0].split(":")
if ROLE == "ps":
    server = socket.create_server(("", int(port)))
    peers = [server.accept()[0] for _ in range(int(os.environ["PSBOOT_NUM_WORKERS"]))]
    while all([peer.recv(1) for peer in peers]):
        answer = b"e" if os.path.exists("finish") else b"g"
        for peer in peers:
            peer.sendall(answer)
    if not os.path.exists("finish"):
        raise ConnectionResetError("a worker is gone")
    forever()
time.sleep(0.2 * TASK)
while (ps := socket.socket()).connect_ex((host, int(port))):
    time.sleep(0.05)
client.ready()
while ps.send(b"?") and (answer := ps.recv(1)) != b"e":
    if not answer:
        raise ConnectionResetError("the ps is gone")
    print("step")
    time.sleep(0.1)
"""
_ENDING = """
mark("finishing")
time.sleep(0.3 + 0.2 * TASK)
mark("finished")
"""
_FLAGS = (
    *(f"--num_nodes={len(NODES)}", "--ready=notify", "--grace=2"),
    *(f"--node_timeout={NODE_TIMEOUT}", "--hang_timeout=8", "--ready_timeout=15"),
)
_SWEEP = (
    *(f"--num_nodes={len(NODES)}", f"--sweep=n={','.join(map(str, range(24)))}"),
    *("--", "sh", "-c", "[ ! -e broken-$PSBOOT_NODE ] && sleep 0.3"),
)
_HANG_SECONDS = 90
VERDICTS = (
    "right",
    "too late",
    "wrong",
    "hang",
    "orphans",
    "second writer",
    "job left",
    "harmed bystander",
)


class Verdict(NamedTuple):
    """One of VERDICTS for one fault."""

    kind: str
    moment: str
    outcome: str


def _arguments(kind: Kind, host: Host) -> list[str]:
    if kind.trainer == "sweep":
        return [*kind.flags, *_SWEEP]
    if kind.trainer == "saving":
        return [*_FLAGS, *kind.flags, *host.probe(_BEGINNING + SAVING_TRAINER + _ENDING)]
    if kind.trainer == "independent":
        return [*_FLAGS, *kind.flags, *host.probe(_BEGINNING + _INDEPENDENT + _ENDING)]
    return [*_FLAGS, "--synchronous", *kind.flags, *host.probe(_BEGINNING + _LOCKSTEP + _ENDING)]


def _await_moment(run: LiveRun, moment: str) -> None:
    host = run.host
    if moment == "start-up":
        wait_for(lambda: host.view().submitted, every=0.005)
    else:
        host.wait_for_state("running")
    if moment == "shutdown":
        run.finish()
        host.wait_for_marks("finishing", 1)
    time.sleep(run.random.uniform(0, 0.8) * run.random.random())


def _final_status(run: LiveRun) -> Any:
    run.launcher.wait(_HANG_SECONDS)

    def ended() -> Any:
        status = run.host.status()
        return status["state"] not in LIVE_STATES and status

    return wait_for(ended, _HANG_SECONDS, every=0.5)


def _judge(host: Host, expected: Expected | None, status: Any) -> str:
    failures = [status["failure"], *map(asdict, host.view().earlier_failures)]
    blamed = [f"{f['role']}-{f['task']}" if f["role"] else f["node"] for f in failures if f]
    if (host.folder / "step-1").exists():
        # A cut-off save fails its next reader once, and a killed script is nobody's fault.
        stumbles = [f for f in failures if f and "EOFError" in "".join(f["last_lines"])]
        blamed = [
            name
            for name, f in zip(blamed, filter(None, failures), strict=True)
            if name and f not in stumbles
        ]
    culprits = [expected.culprit] if expected and expected.culprit else []
    if expected and (status["state"], blamed) == (expected.state, culprits):
        return "right"
    # A fault can come too late to matter, but only a run whose workers all finished may succeed.
    is_complete = len(host.marks("finished")) == WORKERS
    return "too late" if status["state"] == "succeeded" and is_complete and not blamed else "wrong"


@contextlib.contextmanager
def _bystanders(cluster: Cluster) -> Iterator[Callable[[], bool]]:
    """Start an unrelated job and two processes, and yield a check that all three still run."""
    with fresh_host(cluster) as others:
        others.run("sbatch", "-Jother", "--nodelist=gpu05", "--exclusive", "--wrap=exec sleep 999")
        others.start("sleep", 999)
        others.run("setsid", "--fork", "sleep", 999)

        def sleepers() -> list[psutil.Process]:
            sleeping = []
            for process in others.processes():
                with contextlib.suppress(psutil.Error):
                    sleeping += [process] if process.cmdline() == ["sleep", "999"] else []
            return [process for process in sleeping if process.status() != psutil.STATUS_STOPPED]

        wait_for(lambda: len(sleepers()) == 3, every=0.1)
        yield lambda: len(sleepers()) == 3


def _leaves_the_queue(run: LiveRun, kind: Kind) -> bool:
    """Wait for the run's jobs to go. One with a node that is cut off stays COMPLETING."""
    states = "RUNNING,PENDING" if kind.trainer == "saving" else "RUNNING"
    with contextlib.suppress(TimeoutError):
        return wait_for(lambda: not run.host.run("squeue", "-hnx", f"-t{states}").text, 30, 0.2)
    return False


def _kind_of(seed: int) -> str:
    return list(KINDS)[seed % len(KINDS)]


def run_one(seed: int) -> Verdict:
    rng, name = random.Random(seed), _kind_of(seed)
    kind = KINDS[name]
    moment = rng.choice(kind.moments)
    with (
        lab("1,1,1,1,1", *PREEMPTION, *kind.site) as cluster,
        fresh_host(cluster) as host,
        _bystanders(cluster) as are_unharmed,
    ):
        kind.prepare(host)
        run = LiveRun(host, host.launch(*_arguments(kind, host), last="0"), rng)
        expected = status = None
        try:
            _await_moment(run, moment)
            try:
                expected = kind.inject(run)
            except (psutil.NoSuchProcess, TimeoutError):
                if moment != "shutdown":  # Only then may the victim be gone already.
                    raise
            if expected and expected.state == "succeeded":
                run.finish()
            status = _final_status(run)
            outcome = "orphans" if host.leftovers(30) else _judge(host, expected, status)
            outcome = "second writer" if has_two_writers(host) else outcome
            outcome = outcome if _leaves_the_queue(run, kind) else "job left"
        except TimeoutError:
            outcome = "hang"
        if outcome == "too late" and moment != "shutdown":
            outcome = "wrong"
        if not are_unharmed():
            outcome = "harmed bystander"
        if outcome not in VERDICTS[:2]:
            print(f"seed {seed}: {outcome}: {name} at {moment}, expected {expected}\n{status}")
            print(host.leftovers(), run.launcher.text[-2000:], sep="\n", flush=True)
    return Verdict(name, moment, outcome)


def main(first: int, count: int, at_once: int, kinds: str) -> int:
    seeds = [seed for seed in range(first, first + count) if re.search(kinds, _kind_of(seed))]
    with ThreadPoolExecutor(at_once) as pool:
        verdicts = list(pool.map(run_one, seeds))
    tally = Counter((key, v.outcome) for v in verdicts for key in (v.kind, v.moment, "all"))
    rows = [*KINDS, *MOMENTS, "all"]
    show(
        ["fault", *VERDICTS],
        *([row, *(tally[row, outcome] for outcome in VERDICTS)] for row in rows),
    )
    return any(tally["all", outcome] for outcome in VERDICTS[2:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first fault")
    parser.add_argument("--count", type=int, default=10 * len(KINDS))
    parser.add_argument("--at_once", type=int, default=3)
    parser.add_argument("--kinds", default="", help="skip faults whose kind does not match this")
    arguments = parser.parse_args()
    sys.exit(main(arguments.seed, arguments.count, arguments.at_once, arguments.kinds))
