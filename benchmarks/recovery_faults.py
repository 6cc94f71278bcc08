"""Faults that a run should outlive, and steering at any moment."""

import signal
from collections.abc import Callable

import psutil

from benchmarks.fault_kinds import NODES, RAISE, Expected, Kind, Scene
from tests.lab.hosts import wait_for

_SPARE, _SMALLER = ("--spare_nodes=1",), ("--min_nodes=2",)
_BEFORE_THE_END, _RUNNING = ("start-up", "running"), ("running",)
_SIDECAR = "--sidecar=board=sleep 1000"


def _kill_a_follower(scene: Scene) -> Expected:
    victim = f"worker-{scene.random.choice((1, 2))}"
    scene.task(victim).send_signal(scene.random.choice((signal.SIGKILL, RAISE)))
    return Expected("succeeded", victim)


def _lose_a_node(how: str, among: tuple[str, ...] = NODES[1:]) -> Callable[[Scene], Expected]:
    def inject(scene: Scene) -> Expected:
        node, agent = scene.agent(among)
        if how == "DOWN":
            scene.host.set_down(node)
        elif how == "cut":
            scene.host.set_link(node, "down")
        else:
            agent.kill()
        # The run must not end before it has noticed.
        wait_for(lambda: (view := scene.host.view()).earlier_failures or not view.live, 60, 0.1)
        return Expected("succeeded", node)

    return inject


def _lose_the_first_node(scene: Scene) -> Expected:
    scene.host.set_down(NODES[0])
    return Expected("failed", NODES[0])


def _sicken_a_gpu(scene: Scene) -> Expected:
    worker = scene.random.randrange(len(NODES))
    process = scene.task(f"worker-{worker}")
    scene.host.set_card(NODES[worker], "sick_0")
    process.send_signal(RAISE)
    return Expected("succeeded", NODES[worker])


def _kill_the_sidecar(scene: Scene) -> Expected:
    pid = wait_for(lambda: next((t.pid for t in scene.host.view().sidecars.values()), None))
    scene.host.process(pid).kill()
    return Expected("succeeded")


def _kill_the_evaluator(scene: Scene) -> Expected:
    scene.task("evaluator-0").kill()
    return Expected("failed", "evaluator-0")


def _restart(scene: Scene) -> Expected:
    is_done = scene.host.psboot("restart", "x").code == 0 and scene.host.view().attempt == 1
    return Expected("succeeded" if is_done else "restarted")


def _mend_on_hold(scene: Scene) -> Expected:
    victim = scene.worker()
    scene.task(victim).send_signal(RAISE)
    wait_for(lambda: scene.host.view().holds_until, every=0.1)
    return _restart(scene)._replace(culprit=victim)


def _look_at_stacks(scene: Scene) -> Expected:
    scene.host.psboot("stacks", "x")
    return Expected("succeeded")


def _kill_a_trials_worker(scene: Scene) -> Expected:
    def killed() -> bool:
        running = [task for task in scene.host.view().tasks.values() if task.active]
        try:
            scene.host.process(scene.random.choice(running).pid).kill()
        except (IndexError, psutil.NoSuchProcess):
            return not scene.host.view().live
        return True

    wait_for(killed)
    return Expected("succeeded")


RECOVERY_KINDS = {
    "worker dies, restarts alone": Kind(
        _kill_a_follower, ("--max_worker_restarts=1",), trainer="independent"
    ),
    "node DOWN, spare": Kind(_lose_a_node("DOWN"), _SPARE, _BEFORE_THE_END),
    "node DOWN, spare, detached": Kind(
        _lose_a_node("DOWN"), (*_SPARE, "--detach"), _BEFORE_THE_END
    ),
    "agent killed, restarts smaller": Kind(_lose_a_node("kill"), _SMALLER, _BEFORE_THE_END),
    "node cut off, carries on": Kind(
        _lose_a_node("cut"), _SMALLER, _RUNNING, trainer="independent"
    ),
    "spare lost": Kind(_lose_a_node("DOWN", ("gpu04",)), _SPARE, _BEFORE_THE_END),
    "batch host DOWN, with a spare": Kind(_lose_the_first_node, (*_SPARE, "--detach"), _RUNNING),
    "GPU asks for a reset, spare": Kind(_sicken_a_gpu, _SPARE, _RUNNING),
    "sidecar killed": Kind(_kill_the_sidecar, (_SIDECAR,)),
    "evaluator killed": Kind(
        _kill_the_evaluator, ("--evaluator",), _BEFORE_THE_END, trainer="independent"
    ),
    "psboot restart": Kind(_restart, (_SIDECAR,), _RUNNING),
    "worker raises, hold, restart": Kind(_mend_on_hold, ("--hold=60", "--detach"), _RUNNING),
    "psboot stacks": Kind(_look_at_stacks),
    "sweep, node DOWN": Kind(_lose_a_node("DOWN"), ("--min_nodes=1",), _RUNNING, trainer="sweep"),
    "sweep, a trial's worker killed": Kind(
        _kill_a_trials_worker,
        ("--framework=plain", "--workers_per_trial=3", "--jobs_per_gpu=3", "--max_restarts=1"),
        _RUNNING,
        trainer="sweep",
    ),
}
