"""Compares a chain of jobs with submitit's and torchrun's requeues, under Slurm's default delays.

Requeued jobs spend most of their time waiting, so they run at once, each in its own partition.
psboot's DDP chain runs before them, since most of what it loses is CPU time that others would take.
"""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.common import PROGRAMS, fresh_host, lab, ratio, show, spread, target
from tests.lab.hosts import Host, wait_for

_PARTITIONS = {"torchrun": "gpu[01-03]", "ddp": "gpu[04-06]", "submitit": "gpu07", "steps": "gpu08"}
_SLURM_DEFAULTS = ("AuthInfo=cred_expire=120", "SchedulerParameters=sched_interval=60")
_JOB_SECONDS = 40
_CHAIN = (
    "psboot",
    "--run_name=x",
    "--time=1",
    f"--warn_before={60 - _JOB_SECONDS}",
    "--gres=gpu:1",
)
_UNATTENDED = ("--unattended", "--checkpoint=model.pt")
# --unattended would end this chain, since its program never saves.
_PLAIN_CHAIN = ("--detach", "--max_jobs=9")
_DDP, _STEPPING = PROGRAMS / "resuming_ddp.py", PROGRAMS / "stepping.py"
COMMANDS = {
    "torchrun": ("sbatch", "-ptorchrun", PROGRAMS / "requeued_torchrun.sh", _DDP, _JOB_SECONDS),
    "ddp": (*_CHAIN, *_UNATTENDED, "-pddp", "-N2", "--framework=torch", "--", "python", _DDP),
    "submitit": ("python", _STEPPING, "submitit"),
    "steps": (*_CHAIN, *_PLAIN_CHAIN, "-psteps", "--framework=plain", "--", "python", _STEPPING),
}
_HANDOVERS = 3


class Step(NamedTuple):
    """One training step. `job` differs for each start of a job, even after a requeue."""

    job: str
    number: int
    began: float
    ended: float


def _wait_for_jobs(host: Host, count: int, steps: int = 1) -> list[list[Step]]:
    """Wait until job number `count` has taken some steps, and return the steps of each job."""

    def read() -> list[list[Step]] | None:
        with contextlib.suppress(FileNotFoundError):
            rows = map(str.split, (host.folder / "steps").read_text().split("\n")[:-1])
            taken = (Step(job, int(n), float(began), float(ended)) for job, n, began, ended in rows)
            jobs = [list(own) for _, own in itertools.groupby(taken, lambda step: step.job)]
            return jobs if len(jobs) >= count and len(jobs[count - 1]) >= steps else None
        return None

    return wait_for(read, 1200, every=0.5)


def _stop(host: Host, tool: str) -> None:
    host.run("scancel", f"--partition={tool}")


def _handover_seconds(host: Host, tool: str) -> list[float]:
    """Return the time from each job's last step to the next job's first step."""
    host.run(*COMMANDS[tool])
    jobs = _wait_for_jobs(host, _HANDOVERS + 1)
    _stop(host, tool)
    return [later[0].began - earlier[-1].ended for earlier, later in itertools.pairwise(jobs)]


def _kept_and_lost_seconds(host: Host, tool: str) -> tuple[float, dict[str, float]]:
    """Run through several faults, and return the seconds of kept training and those lost, by cause.

    A rank is killed in jobs 1 and 2, and the first node goes down in job 3. Four jobs reach their
    time limit.
    """
    began = time.time()
    # Otherwise every node's one card is next to CPU 0, and psboot binds all ranks to that core.
    host.run(*COMMANDS[tool], FAKE_NVML_ONE_SOCKET="1")
    for job in (1, 2):
        _wait_for_jobs(host, job, steps=30)
        host.process(int((host.folder / "pid1").read_text())).kill()
    _wait_for_jobs(host, 3, steps=30)
    host.set_down(host.run("squeue", "-h", "-tR", f"-p{tool}", "-o%B").text.strip())
    steps = list(itertools.chain(*_wait_for_jobs(host, 6)))
    _stop(host, tool)
    last = {step.number: step for step in steps if step.number <= steps[-1].number}
    kept = sum(step.ended - step.began for step in last.values())
    lost = {"before the first step": steps[0].began - began}
    lost["repeated steps"] = sum(step.ended - step.began for step in steps) - kept
    for earlier, later in itertools.pairwise(steps):
        cause = "between steps" if later.number > earlier.number else "restarts"
        cause = cause if later.job == earlier.job else f"start of job {later.job}"
        lost[cause] = lost.get(cause, 0) + later.began - earlier.ended
    return kept, lost


def main() -> None:
    lines = [
        *_SLURM_DEFAULTS,
        *(f"PartitionName={n} Nodes={nodes}" for n, nodes in _PARTITIONS.items()),
    ]
    options = (word for line in lines for word in ("--conf", line))
    with lab(",".join("1" * 8), *options) as cluster, contextlib.ExitStack() as stack:
        hosts = {tool: stack.enter_context(fresh_host(cluster)) for tool in COMMANDS}
        hosts["ddp"].run("python", "-c", "import torch._dynamo")  # Warms the file cache.
        results = {"psboot": _kept_and_lost_seconds(hosts["ddp"], "ddp")}
        with ThreadPoolExecutor() as pool:
            gaps = [pool.submit(_handover_seconds, hosts[t], t) for t in ("steps", "submitit")]
            results["torchrun"] = _kept_and_lost_seconds(hosts["torchrun"], "torchrun")
    psboot_gaps, submitit_gaps = (future.result() for future in gaps)
    show(
        [f"median of {_HANDOVERS}", "last step to next job's first (s)"],
        ["psboot", spread(psboot_gaps)],
        ["submitit", spread(submitit_gaps)],
    )
    seconds = {tool: (kept, sum(lost.values())) for tool, (kept, lost) in results.items()}
    show(["psboot lost in", "seconds"], *([c, f"{s:.1f}"] for c, s in results["psboot"][1].items()))
    show(
        ["", "kept steps (s)", "lost (s)", "share kept"],
        *(
            [t, f"{k:.0f}", f"{lost:.0f}", f"{k / (k + lost):.0%}"]
            for t, (k, lost) in seconds.items()
        ),
    )
    show(
        target("handover, to submitit's", ratio(psboot_gaps, submitit_gaps), 0.1),
        target("time lost, to torchrun's", seconds["psboot"][1] / seconds["torchrun"][1], 0.05),
    )


if __name__ == "__main__":
    main()
