"""Compares psboot with srun, submitit and torchrun, on 8 trivial processes over 4 nodes."""

import argparse
import contextlib
import statistics
import time
from collections import Counter, defaultdict

import psutil

from benchmarks.common import PROGRAMS, cpu_seconds, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Host, wait_for

_TRIVIAL = str(PROGRAMS / "trivial.py")
_SRUN = ("srun", "--nodes=4", "--gres=gpu:2", "--kill-on-bad-exit")
_TORCHRUN = "torchrun --nnodes=4 --nproc_per_node=2 --node_rank=$SLURM_NODEID --master_addr=gpu01"
_PSBOOT = ("python", "-m", "psboot", "--run_name=x", "--num_nodes=4", "--framework=plain")
# The least that any agent in Python with gRPC could do.
_BASELINE = """
import grpc, os, sys
tasks = {os.spawnvp(os.P_NOWAIT, "python", sys.argv[1:]) for _ in range(2)}
for survivor in tasks - {os.wait()[0]}:
    os.kill(survivor, 9)
os._exit(1)
"""
COMMANDS = {
    "srun": (*_SRUN, "--ntasks-per-node=2", "python", _TRIVIAL),
    "import grpc": (*_SRUN, "--ntasks-per-node=1", "python", "-c", _BASELINE, "python", _TRIVIAL),
    "submitit": ("python", str(PROGRAMS / "with_submitit.py"), "python", _TRIVIAL),
    "torchrun": (*_SRUN, "--ntasks-per-node=1", "sh", "-c", f'exec {_TORCHRUN} "$0"', _TRIVIAL),
    "psboot": (*_PSBOOT, "--", "python", _TRIVIAL),
}
_IDLE_SECONDS = 30


def _running(host: Host) -> list[list[str]]:
    """Wait for all 8 tasks, and return the node, process id and start time of each."""
    wait_for(lambda: len(list(host.folder.glob("*.up"))) == 8)
    return sorted(path.stem.split("-") for path in host.folder.glob("*.up"))


def _megabytes_on_fullest_node(host: Host) -> float:
    resident: Counter[str] = Counter()
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            if "SLURM_STEP_ID" in (env := process.environ()):
                resident[env["SLURMD_NODENAME"]] += process.memory_info().rss
    return max(resident.values()) / 1e6


def _one_round(host: Host, tool: str) -> dict[str, float]:
    began = time.time()
    launcher = host.start(*COMMANDS[tool])
    tasks = _running(host)
    start = max(float(started) for _, _, started in tasks) - began
    memory = _megabytes_on_fullest_node(host)
    victim = host.process(int(tasks[5][1]))
    killed = time.time()
    victim.kill()
    launcher.wait()
    return {"start": start, "exit": time.time() - killed, "memory": memory}


def _idle_percent(host: Host) -> list[float]:
    host.start(*COMMANDS["psboot"])
    _running(host)
    host.wait_for_state("running")
    agents = [agent for _, agent in sorted(host.agents().items())]
    before = list(map(cpu_seconds, agents))
    time.sleep(_IDLE_SECONDS)
    used = (cpu_seconds(agent) - then for agent, then in zip(agents, before, strict=True))
    return [100 * seconds / _IDLE_SECONDS for seconds in used]


def main(rounds: int) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with lab("2,2,2,2") as cluster:
        for turn in range(-1, rounds):  # The first round warms the file cache.
            for tool in COMMANDS:
                with fresh_host(cluster) as host:
                    measured = _one_round(host, tool)
                for name, value in measured.items() if turn >= 0 else ():
                    figures[name][tool].append(value)
        with fresh_host(cluster) as host:
            idle = _idle_percent(host)
    start, end = figures["start"], figures["exit"]
    baseline = statistics.median(figures["memory"]["srun"])
    overhead = {tool: [total - baseline for total in figures["memory"][tool]] for tool in COMMANDS}
    show(
        [f"median of {rounds}", "all running (s)", "kill to exit (s)", "own memory per node (MB)"],
        *(
            [tool, spread(start[tool]), spread(end[tool]), spread(overhead[tool], 1)]
            for tool in overhead
        ),
    )
    show(
        target("start, to submitit's", ratio(start["psboot"], start["submitit"]), 0.35),
        target("start, to torchrun's", ratio(start["psboot"], start["torchrun"]), 0.2),
        target("kill to exit, to submitit's", ratio(end["psboot"], end["submitit"]), 1),
        target("own memory on the fullest node, MB", statistics.median(overhead["psboot"]), 50),
        target("idle agent, % of a core", max(idle[1:]), 0.5),
        target("idle agent with the coordinator, %", idle[0], 0.5),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    main(parser.parse_args().rounds)
