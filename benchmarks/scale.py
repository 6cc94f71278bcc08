"""Measures psboot on 128 lab nodes, and the coordinator against 16,384 simulated agents."""

import asyncio
import time

from benchmarks import simulated_agents
from benchmarks.common import fresh_host, lab, show, target
from tests.lab.hosts import Host, wait_for

_TRIVIAL = ("sh", "-c", ": > $$.up; exec sleep 600")
# The least that any agent in Python with gRPC could do.
_BASELINE = "import grpc, os, sys; os.execvp('sh', sys.argv[1:])"
_SIMULATED = (102, 4096, 16384)


def _on_real_nodes(host: Host, nodes: int, *launcher: str) -> list[str]:
    began = time.time()
    run = host.start(*launcher, *_TRIVIAL)
    wait_for(lambda: len(list(host.folder.glob("*.up"))) == nodes, 300, every=0.05)
    start = time.time() - began
    victim = host.process(max(int(path.stem) for path in host.folder.glob("*.up")))
    killed = time.time()
    victim.kill()
    result, end = run.wait(), time.time() - killed
    if "was killed by SIGKILL" not in result.text and "Killed" not in result.text:
        raise RuntimeError(f"the kill was not reported:\n{result.text}")
    return [f"{start:.2f}", f"{end:.2f}", str(len(host.leftovers(5)))]


def real_nodes() -> None:
    rows = [["nodes", "launcher", "all running (s)", "kill to exit (s)", "left behind"]]
    for nodes in (13, 128):
        srun = ("srun", f"--nodes={nodes}", "--gres=gpu:1", "--kill-on-bad-exit")
        psboot = ("psboot", "--run_name=x", f"--num_nodes={nodes}", "--framework=plain", "--")
        launchers = {
            "srun": srun,
            "import grpc": (*srun, "python", "-c", _BASELINE),
            "psboot": psboot,
        }
        with lab(",".join("1" * nodes)) as cluster:
            for tool, words in launchers.items():
                with fresh_host(cluster) as host:
                    rows.append([str(nodes), tool, *_on_real_nodes(host, nodes, *words)])
    show(*rows)


async def simulated_nodes() -> None:
    small, *_, full = results = [await simulated_agents.measure(size) for size in _SIMULATED]
    show(
        ["coordinator", *(f"{size:,} agents" for size in _SIMULATED)],
        *([name, *(f"{result[name]:.2f}" for result in results)] for name in full),
    )
    costs = [name for name in full if "per agent" in name]
    show(*(target(f"{name}, to that at 102", full[name] / small[name], 2) for name in costs))


if __name__ == "__main__":
    real_nodes()
    asyncio.run(simulated_nodes())
