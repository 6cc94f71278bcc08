"""Times the start and recovery of DDP trainers under psboot, torchrun and NVIDIA's ft_launcher."""

import argparse
import importlib.util
import time
from collections import defaultdict

from benchmarks.common import PROGRAMS, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Background, Host, wait_for

# Each trainer, and its aims for the first step and the recovery, as shares of torchrun's time.
_TRAINERS = {"timed_ddp.py": (0.35, 0.05), "timed_hf.py": (None, 0.2)}
_SRUN = ("srun", "--nodes=2", "--ntasks-per-node=1", "--gres=gpu:2", "--nodelist=gpu01,gpu02")
_ELASTIC = (
    "--nnodes=2",
    "--nproc_per_node=2",
    "--max_restarts=3",
    "--rdzv_backend=c10d",
    "--rdzv_endpoint=gpu01:29400",
)
_PSBOOT = ("psboot", "--run_name=x", "--num_nodes=2", "--framework=torch", "--max_restarts=3")
COMMANDS = {
    "torchrun": (*_SRUN, "torchrun", *_ELASTIC),
    "ft_launcher": (*_SRUN, "ft_launcher", *_ELASTIC, "--ignore-missing-fault-tol-cfg"),
    "psboot": (*_PSBOOT, "--", "python"),
}


def _first_steps(host: Host, run: Background, count: int) -> list[list[str]]:
    """Wait for `count` first steps, and return the time, rank and pid of each, oldest first."""

    def have_stepped() -> bool:
        if run.popen.poll() is not None:
            raise TimeoutError
        return len(list(host.folder.glob("*.step"))) >= count

    wait_for(have_stepped, 120, every=0.05)
    return sorted(path.stem.split("-") for path in host.folder.glob("*.step"))


def _one_round(host: Host, tool: str, script: str) -> tuple[float, float]:
    began = time.time()
    # Without this, torchrun's ranks do not find each other again after a restart.
    shared = {} if tool.startswith("psboot") else {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    run = host.start(*COMMANDS[tool], PROGRAMS / script, **shared)
    try:
        steps = _first_steps(host, run, 4)
        victim = host.process(next(int(pid) for _, rank, pid in steps if rank == "3"))
        killed = time.time()
        victim.kill()
        return float(steps[-1][0]) - began, float(_first_steps(host, run, 8)[-1][0]) - killed
    except TimeoutError:
        raise RuntimeError(f"{tool} did not get there:\n{run.text[-3000:]}") from None


def compare(script: str, rounds: int) -> None:
    first: dict[str, list[float]] = defaultdict(list)
    recovery: dict[str, list[float]] = defaultdict(list)
    tools = list(COMMANDS)
    if not importlib.util.find_spec("nvidia_resiliency_ext"):
        print("ft_launcher is left out: it comes with `pip install nvidia-resiliency-ext`.")
        tools.remove("ft_launcher")
    with lab("2,2") as cluster:
        with fresh_host(cluster) as host:
            host.run("python", "-c", "from transformers import Trainer")  # Warms the file cache.
        for tool in tools * rounds:
            with fresh_host(cluster) as host:
                for figures, seconds in zip(
                    (first, recovery), _one_round(host, tool, script), strict=True
                ):
                    figures[tool].append(seconds)
    show(
        [f"{script}, median of {rounds}", "first step (s)", "kill to next step (s)"],
        *([tool, spread(first[tool]), spread(recovery[tool])] for tool in tools),
    )
    measures = zip(
        ("first step", "kill to next step"), (first, recovery), _TRAINERS[script], strict=True
    )
    show(
        *(
            target(f"{name}, to torchrun's", ratio(times["psboot"], times["torchrun"]), aim)
            for name, times, aim in measures
            if aim
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trainer", choices=_TRAINERS)
    chosen = parser.parse_args()
    for trainer in [chosen.trainer] if chosen.trainer else _TRAINERS:
        compare(trainer, chosen.rounds)
