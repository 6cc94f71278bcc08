"""Faults for benchmarks.faults that hit a chain of jobs, also during a save or a handover."""

import time
from collections.abc import Callable

from benchmarks.fault_kinds import NODES, Expected, Kind, LiveRun
from tests.lab.hosts import Host, wait_for

# Worker 0 saves constantly and in two writes, so that a kill usually leaves half a checkpoint.
# Every worker appends its attempt number to its own file. Numbers out of order show that two
# attempts wrote at the same time.
TRAINER = """
if ROLE == "ps":
    forever()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
last = os.environ["PSBOOT_CHECKPOINT"]
if TASK == 0 and last and open(last).read() != "whole":
    raise EOFError(last)
step = int(last.rpartition("-")[2] or 0)
while not (ATTEMPT and os.path.exists("finish")):
    with open(f"writes-{TASK}", "a") as file:
        print(ATTEMPT, file=file)
    step += 1
    with open(f"step-{step}" if TASK == 0 else os.devnull, "wb", 0) as file:
        file.write(b"wh")
        time.sleep(0.04)
        file.write(b"ole")
    time.sleep(0.01)
    if step == 2:
        mark("saved")
"""
_CHAIN = ("--detach", "--max_jobs=4", "--checkpoint=step-*", "--hang_timeout=0")
_SHORT_JOBS = ("--time=1", "--warn_before=56")


def has_two_writers(host: Host) -> bool:
    """Tell whether a worker of an earlier attempt wrote after a later attempt had begun."""
    histories = (list(map(int, file.read_text().split())) for file in host.folder.glob("writes-*"))
    return any(attempts != sorted(attempts) for attempts in histories)


def _once_saved(inject: Callable[[LiveRun], Expected], *flags: str) -> Kind:
    """Return a fault that is injected after every worker has reached its second step."""

    def inject_after_save(run: LiveRun) -> Expected:
        run.host.wait_for_marks("saved", len(NODES))
        return inject(run)

    return Kind(inject_after_save, (*_CHAIN, *flags), ("running",), trainer="saving")


def _kill_the_writer(run: LiveRun) -> Expected:
    run.task("worker-0").kill()
    return Expected("succeeded", "worker-0")


def _lose_node(nodes: tuple[str, ...], *, is_cut: bool) -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        node = run.random.choice(nodes)
        if is_cut:
            run.host.lose_node(node)
        else:
            run.host.set_down(node)
        return Expected("succeeded", node)

    return inject


def _cut_a_worker_off(run: LiveRun) -> Expected:
    run.host.set_link(node := run.random.choice(NODES[1:]), "down")
    return Expected("succeeded", node)


def _kill_the_batch_script(run: LiveRun) -> Expected:
    job = run.host.view().launches[0].event.job_id
    for process in run.host.processes():
        if (
            process.cmdline()[3:5] == ["--role", "batch"]
            and process.environ()["SLURM_JOB_ID"] == job
        ):
            process.kill()
    return Expected("succeeded")


def _preempt(run: LiveRun) -> Expected:
    run.host.add_priority_partition()
    run.host.run("srun", "--partition=hi", "--nodelist=gpu02", "--exclusive", "true")
    return Expected("succeeded")


def _scancel(run: LiveRun) -> Expected:
    run.host.run("scancel", "--name=x")
    return Expected("cancelled")


def _cancel(run: LiveRun) -> Expected:
    run.host.psboot("cancel", "x")
    return Expected("cancelled")


def _in_the_handover(inject: Callable[[LiveRun], Expected]) -> Kind:
    """Return a fault that is injected between one job's time limit and the next job's start."""

    def at_the_limit(run: LiveRun) -> Expected:
        wait_for(lambda: (view := run.host.view()).interrupted or view.requeues)
        # The grace period takes 2 s, and the next job starts after it.
        time.sleep(run.random.uniform(0, 3))
        return inject(run)

    return _once_saved(at_the_limit, *_SHORT_JOBS)


CHAIN_KINDS = {
    "writer killed in a save": _once_saved(_kill_the_writer, "--max_restarts=1"),
    "worker cut off from all but storage": _once_saved(_cut_a_worker_off, "--spare_nodes=1"),
    "chain, killed in a save at the limit": _in_the_handover(lambda _: Expected("succeeded")),
    "chain, first node DOWN": _once_saved(_lose_node(NODES[:1], is_cut=False)),
    "chain, first node cut off": _once_saved(_lose_node(NODES[:1], is_cut=True)),
    "chain, other node cut off": _once_saved(_lose_node(NODES[1:], is_cut=True)),
    "chain, preempted": _once_saved(_preempt),
    "chain, script killed": _once_saved(_kill_the_batch_script),
    "chain, script killed in the handover": _in_the_handover(_kill_the_batch_script),
    "chain, scancel in the handover": _in_the_handover(_scancel),
    "chain, psboot cancel in the handover": _in_the_handover(_cancel),
}
