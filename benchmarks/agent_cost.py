"""Measures an agent's start-up CPU time and memory on 32 nodes, against `import grpc` alone."""

import argparse
import statistics

import psutil

from benchmarks.common import cpu_seconds, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Host, wait_for

_NODES = 32
_BASELINE = "import grpc, os, time; open(f'{os.getpid()}.up', 'w'); time.sleep(600)"
COMMANDS = {
    "import grpc": ("srun", f"--nodes={_NODES}", "python", "-c", _BASELINE),
    "agent": (
        *("psboot", "--run_name=x", f"--num_nodes={_NODES}", "--framework=plain"),
        *("--", "sh", "-c", ": > $PPID.up; exec sleep 600"),
    ),
}


def _one_round(host: Host, tool: str) -> tuple[float, float]:
    host.start(*COMMANDS[tool])
    wait_for(lambda: len(list(host.folder.glob("*.up"))) == _NODES, every=0.05)
    pythons: list[psutil.Process] = [
        process
        for process in host.processes()
        if process.name().startswith("python") and "SLURM_STEP_ID" in process.environ()
    ]
    return (
        statistics.median(1000 * cpu_seconds(process) for process in pythons),
        statistics.median(process.memory_info().rss / 1e6 for process in pythons),
    )


def main(rounds: int) -> None:
    cpu: dict[str, list[float]] = {tool: [] for tool in COMMANDS}
    memory: dict[str, list[float]] = {tool: [] for tool in COMMANDS}
    with lab(",".join("1" * _NODES)) as cluster:
        for tool in list(COMMANDS) * rounds:
            with fresh_host(cluster) as host:
                for figures, value in zip((cpu, memory), _one_round(host, tool), strict=True):
                    figures[tool].append(value)
    show(
        [f"median of {rounds}", "CPU (ms)", "memory (MB)"],
        *([tool, spread(cpu[tool], 0), spread(memory[tool], 1)] for tool in COMMANDS),
    )
    show(
        target(
            "an agent's CPU time, to import grpc's", ratio(cpu["agent"], cpu["import grpc"]), 1.5
        ),
        target(
            "an agent's memory, to import grpc's",
            ratio(memory["agent"], memory["import grpc"]),
            1.3,
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args().rounds)
