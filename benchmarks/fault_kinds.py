"""The faults that benchmarks.faults injects, and the ending that each calls for."""

import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from psboot.control.wire import candidate_ports
from tests.lab.hosts import Background, Host, wait_for

NODES = ("gpu01", "gpu02", "gpu03")
WORKERS = 3
MOMENTS = ("start-up", "running", "shutdown")
NODE_TIMEOUT = 5


class Expected(NamedTuple):
    """`culprit` is a task's or a node's name: the root cause, or what was recovered from."""

    state: str
    culprit: str | None = None


@dataclass
class Scene:
    """A run that is under way."""

    host: Host
    launcher: Background
    random: random.Random

    def worker(self) -> str:
        return f"worker-{self.random.randrange(WORKERS)}"

    def task(self, name: str) -> psutil.Process:
        wait_for(lambda: name in self.host.marks("up") or self.host.marks("finished"))
        return self.host.process(self.host.marks("up")[name])

    def agent(self) -> tuple[str, psutil.Process]:
        node = self.random.choice(NODES)
        return node, wait_for(lambda: self.host.agents().get(node), 10)

    def job(self) -> str:
        return wait_for(lambda: self.host.view().job).job_id


def _signal_task(number: int, state: str, name: str = "") -> Callable[[Scene], Expected]:
    def inject(scene: Scene) -> Expected:
        victim = name or scene.worker()
        scene.task(victim).send_signal(number)
        return Expected(state, victim)

    return inject


def _kill_agent(state: str) -> Callable[[Scene], Expected]:
    def inject(scene: Scene) -> Expected:
        node, agent = scene.agent()
        agent.kill()
        return Expected(state, node)

    return inject


def _cut_node(scene: Scene) -> Expected:
    node, _ = scene.agent()
    scene.host.set_link(node, "down")
    return Expected("failed", node)


def _short_outage(scene: Scene) -> Expected:
    node, _ = scene.agent()
    scene.host.set_link(node, "down")
    time.sleep(scene.random.uniform(0.2, NODE_TIMEOUT / 3))
    scene.host.set_link(node, "up")
    return Expected("succeeded")


def _short_pause(scene: Scene) -> Expected:
    _, agent = scene.agent()
    agent.suspend()
    time.sleep(scene.random.uniform(0.2, NODE_TIMEOUT / 2))
    agent.resume()
    return Expected("succeeded")


def _signal_launcher(*numbers: int) -> Callable[[Scene], Expected]:
    def inject(scene: Scene) -> Expected:
        scene.launcher.process.send_signal(scene.random.choice(numbers))
        return Expected("cancelled")

    return inject


def _cancel(scene: Scene) -> Expected:
    scene.host.psboot("cancel", "x")
    return Expected("cancelled")


def _scancel(scene: Scene) -> Expected:
    scene.host.run("scancel", scene.job())
    return Expected("cancelled")


def _preempt(state: str) -> Callable[[Scene], Expected]:
    def inject(scene: Scene) -> Expected:
        scene.agent()
        scene.host.add_priority_partition()
        scene.host.run("srun", "--partition=hi", "--nodes=4", "--exclusive", "true")
        return Expected(state)

    return inject


def _garbage(scene: Scene) -> Expected:
    launch = wait_for(lambda: scene.host.view().launch).name
    target = f"/dev/tcp/{NODES[0]}/{candidate_ports(launch)[0]}"
    scene.host.run("bash", "-c", f"head -c 3000000 /dev/urandom > {target}")
    return Expected("succeeded")


def fill_disk(host: Host) -> None:
    """Make every write to a worker's log fail as on a full disk."""
    host.path("logs").mkdir(parents=True)
    for worker in range(WORKERS):
        os.symlink("/dev/full", host.path("logs", f"worker-{worker}.log"))


class Kind(NamedTuple):
    """`flags` are the run's own; `prepare` acts before it starts."""

    inject: Callable[[Scene], Expected]
    flags: tuple[str, ...] = ()
    moments: tuple[str, ...] = MOMENTS
    prepare: Callable[[Host], None] = lambda _: None


# After its chief has succeeded, a synchronous run waits a minute for a stuck worker by design.
_BEFORE_THE_END = ("start-up", "running")
KINDS = {
    "worker raises": Kind(_signal_task(signal.SIGUSR1, "failed")),
    "worker killed": Kind(_signal_task(signal.SIGKILL, "failed")),
    "ps killed": Kind(_signal_task(signal.SIGKILL, "failed", "ps-0")),
    "worker killed, restart": Kind(
        _signal_task(signal.SIGKILL, "succeeded"), ("--max_restarts=1",)
    ),
    "worker raises, disk full": Kind(_signal_task(signal.SIGUSR1, "failed"), prepare=fill_disk),
    "worker hangs": Kind(_signal_task(signal.SIGUSR2, "failed"), moments=_BEFORE_THE_END),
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
}
