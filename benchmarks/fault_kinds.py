"""The faults that benchmarks.faults injects, and how the run must end after each."""

import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from psboot.transport.wire import candidate_ports
from tests.lab.hosts import Background, Host, wait_for

NODES = ("gpu01", "gpu02", "gpu03")
WORKERS = 3
MOMENTS = ("start-up", "running", "shutdown")
NODE_TIMEOUT = 5
# What the trainer does on each of these signals.
RAISE, HANG, RAISE_SLOWLY, LEAVE = (signal.SIGRTMIN + offset for offset in range(4))


class Expected(NamedTuple):
    """How a run must end. `culprit` is the task or node to be blamed, even after a recovery."""

    state: str
    culprit: str | None = None


@dataclass
class LiveRun:
    """A live run, with helpers that pick a random victim in it."""

    host: Host
    launcher: Background
    random: random.Random

    def worker(self) -> str:
        return f"worker-{self.random.randrange(WORKERS)}"

    def task(self, name: str) -> psutil.Process:
        wait_for(lambda: name in self.host.marks("up") or self.host.marks("finished"))
        return self.host.process(self.host.marks("up")[name])

    def agent(self, among: Sequence[str] = NODES) -> tuple[str, psutil.Process]:
        node = self.random.choice(among)
        return node, wait_for(lambda: self.host.agents().get(node), 10)

    def has_left_the_queue(self) -> bool:
        return "RUNNING" not in self.host.run("squeue", "-h", "--name=x", "--format=%T").text

    def finish(self) -> None:
        (self.host.folder / "finish").touch()

    def job(self) -> str:
        return wait_for(lambda: self.host.view().job).job_id


def _signal_task(number: int, state: str, name: str = "") -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        victim = name or run.worker()
        run.task(victim).send_signal(number)
        return Expected(state, victim)

    return inject


def _kill_agent(state: str) -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        node, agent = run.agent()
        agent.kill()
        return Expected(state, node)

    return inject


def _cut_node(run: LiveRun) -> Expected:
    node, _ = run.agent()
    run.host.set_link(node, "down")
    return Expected("failed", node)


def _short_outage(run: LiveRun) -> Expected:
    node, _ = run.agent()
    run.host.set_link(node, "down")
    time.sleep(run.random.uniform(0.2, NODE_TIMEOUT / 3))
    run.host.set_link(node, "up")
    return Expected("succeeded")


def _short_pause(run: LiveRun) -> Expected:
    _, agent = run.agent()
    agent.suspend()
    time.sleep(run.random.uniform(0.2, NODE_TIMEOUT / 2))
    agent.resume()
    return Expected("succeeded")


def _signal_launcher(*numbers: int) -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        run.launcher.process.send_signal(run.random.choice(numbers))
        return Expected("cancelled")

    return inject


def _cancel(run: LiveRun) -> Expected:
    run.host.psboot("cancel", "x")
    return Expected("cancelled")


def _scancel(run: LiveRun) -> Expected:
    run.host.run("scancel", run.job())
    return Expected("cancelled")


def _preempt(state: str) -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        run.agent()
        run.host.add_priority_partition()
        run.host.run("srun", "--partition=hi", "--nodelist=gpu0[1-4]", "--exclusive", "true")
        return Expected(state)

    return inject


def _garbage(run: LiveRun) -> Expected:
    launch = wait_for(lambda: run.host.view().launch).name
    target = f"/dev/tcp/{NODES[0]}/{candidate_ports(launch)[0]}"
    run.host.run("bash", "-c", f"head -c 3000000 /dev/urandom > {target}")
    return Expected("succeeded")


def _suspend_job(run: LiveRun) -> Expected:
    run.agent()
    run.host.run("scontrol", "suspend", run.job())
    time.sleep(2 + run.random.uniform(1, 2) * NODE_TIMEOUT)  # Slurm takes 2 s to stop it.
    run.host.run("scontrol", "resume", run.job())
    time.sleep(1)
    return Expected("succeeded")


def _stop_launcher(run: LiveRun) -> Expected:
    run.agent()
    run.launcher.process.suspend()
    run.finish()
    wait_for(run.has_left_the_queue, 60, every=0.2)
    run.launcher.resume()
    return Expected("succeeded")


def _cancel_with_stopped_launcher(run: LiveRun) -> Expected:
    run.launcher.process.suspend()
    run.host.psboot("cancel", "x")
    run.launcher.popen.send_signal(signal.SIGCONT)
    return Expected("cancelled")


def _send_user_signal(run: LiveRun) -> Expected:
    # Here Slurm signals every process itself, which ends a trainer that has no handler yet.
    run.host.wait_for_marks("up", WORKERS + 1)
    run.host.run("scancel", f"--signal={run.random.choice(['USR1', 'USR2'])}", run.job())
    wait_for(lambda: len(run.host.marks("warned")) >= WORKERS, 20)
    return Expected("succeeded")


def _set_down(run: LiveRun) -> Expected:
    node, _ = run.agent()
    run.host.set_down(node)
    return Expected("failed", node)


def _block_event_log(run: LiveRun) -> Expected:
    log = run.host.path("meta", "events.jsonl")
    run.host.run_on(NODES[0], "mount", "--bind", "-o", "ro", log, log)
    return _signal_task(RAISE, "failed")(run)


def _cancel_with_damaged_log(run: LiveRun) -> Expected:
    with run.host.path("meta", "events.jsonl").open("ab") as log:
        log.write(run.random.randbytes(500))
    return _cancel(run)


def _replace_folder(run: LiveRun) -> Expected:
    """Replace the run with a new one, which must not inherit the old run's success."""
    host, old = run.host, run.job()
    # A task that marks its start later would make the folder again, and psboot would refuse that.
    host.wait_for_marks("up", WORKERS + 1)
    wait_for(lambda: host.run("rm", "-r", host.path()).code == 0)
    host.launch("--detach", "--slurm_arg=--hold", "--framework=plain", "--", "false").wait()
    run.finish()
    wait_for(run.has_left_the_queue, 60, every=0.2)
    if run.job() == old or host.status()["state"] != "pending":
        return Expected("pending")
    host.run("scontrol", "release", run.job())
    return Expected("failed", "worker-0")


def _kill_agent_in_an_outage(run: LiveRun) -> Expected:
    controller = run.host.controller()
    controller.suspend()
    expected = _kill_agent("succeeded")(run)
    time.sleep(run.random.uniform(5, 10))
    controller.resume()
    return expected


def _break_a_slot(run: LiveRun) -> Expected:
    node, _ = run.agent()
    (run.host.folder / f"broken-{node}").touch()
    return Expected("succeeded")


def fill_disk(host: Host) -> None:
    """Make every write to a worker's log fail as on a full disk."""
    host.path("logs").mkdir(parents=True)
    host.path("train", "prepared").mkdir(parents=True)  # So that --resume takes the folder.
    for worker in range(WORKERS):
        os.symlink("/dev/full", host.path("logs", f"worker-{worker}.log"))


class Kind(NamedTuple):
    """A kind of fault. The run gets `flags`, and `prepare` is called before it starts."""

    inject: Callable[[LiveRun], Expected]
    flags: tuple[str, ...] = ()
    moments: tuple[str, ...] = MOMENTS
    prepare: Callable[[Host], None] = lambda _: None
    # Further options of the lab.
    site: tuple[str, ...] = ()
    # "lockstep", "independent" (no worker waits for another) or "sweep".
    trainer: str = "lockstep"


# After its chief has succeeded, a synchronous run waits a minute for a stuck worker by design.
_BEFORE_THE_END = ("start-up", "running")
_RUNNING = ("running",)
KINDS = {
    "worker raises": Kind(_signal_task(RAISE, "failed")),
    "worker killed": Kind(_signal_task(signal.SIGKILL, "failed")),
    "ps killed": Kind(_signal_task(signal.SIGKILL, "failed", "ps-0")),
    "worker killed, restart": Kind(
        _signal_task(signal.SIGKILL, "succeeded"), ("--max_restarts=1",)
    ),
    "worker raises, disk full": Kind(
        _signal_task(RAISE, "failed"), ("--resume",), prepare=fill_disk
    ),
    "worker hangs": Kind(_signal_task(HANG, "failed"), moments=_BEFORE_THE_END),
    "worker frozen": Kind(_signal_task(signal.SIGSTOP, "failed"), moments=_BEFORE_THE_END),
    "agent killed": Kind(_kill_agent("failed")),
    "agent killed, requeue": Kind(_kill_agent("succeeded"), ("--detach", "--max_requeues=1")),
    "node cut off": Kind(_cut_node),
    "short outage": Kind(_short_outage),
    "short pause": Kind(_short_pause),
    "Ctrl-C or hang-up": Kind(_signal_launcher(signal.SIGINT, signal.SIGHUP)),
    "launcher killed": Kind(_signal_launcher(signal.SIGKILL)),
    "psboot cancel": Kind(_cancel, ("--detach", "--max_requeues=1")),
    "scancel": Kind(_scancel),
    "preempted": Kind(_preempt("preempted"), moments=_BEFORE_THE_END),
    "preempted, requeue": Kind(_preempt("succeeded"), ("--detach",), _BEFORE_THE_END),
    "garbage to the coordinator": Kind(_garbage),
    "worker raises, slow to exit": Kind(_signal_task(RAISE_SLOWLY, "failed"), moments=_RUNNING),
    "worker leaves early with 0": Kind(_signal_task(LEAVE, "failed"), moments=_RUNNING),
    "job suspended": Kind(_suspend_job),
    "job suspended, detached": Kind(_suspend_job, ("--detach",)),
    "launcher stopped": Kind(_stop_launcher),
    "launcher stopped, cancel": Kind(_cancel_with_stopped_launcher),
    "USR1 or USR2 to the job": Kind(_send_user_signal, moments=_RUNNING),
    "node set DOWN": Kind(_set_down),
    "worker raises, event log read-only": Kind(_block_event_log, moments=_RUNNING),
    "cancel, event log damaged": Kind(_cancel_with_damaged_log, ("--detach",)),
    "folder removed, name used again": Kind(_replace_folder, ("--detach",), _RUNNING),
    "agent killed, Slurm away, requeue": Kind(
        _kill_agent_in_an_outage,
        ("--detach", "--max_requeues=1"),
        _RUNNING,
        site=("--conf", "MessageTimeout=3"),
    ),
    "sweep, one node fails every trial": Kind(_break_a_slot, moments=_RUNNING, trainer="sweep"),
}
