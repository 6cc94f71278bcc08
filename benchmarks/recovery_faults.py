"""More faults for benchmarks.faults: those that a run should survive, and live control verbs."""

import signal
from collections.abc import Callable

import psutil

from benchmarks.fault_kinds import NODES, RAISE, Expected, Kind, LiveRun
from tests.lab.hosts import wait_for

_SPARE, _SMALLER = ("--spare_nodes=1",), ("--min_nodes=2",)
_BEFORE_THE_END, _RUNNING = ("start-up", "running"), ("running",)
_SIDECAR = "--sidecar=board=sleep 1000"


def _kill_a_non_chief(run: LiveRun) -> Expected:
    victim = f"worker-{run.random.choice((1, 2))}"
    run.task(victim).send_signal(run.random.choice((signal.SIGKILL, RAISE)))
    return Expected("succeeded", victim)


def _lose_a_node(how: str, among: tuple[str, ...] = NODES[1:]) -> Callable[[LiveRun], Expected]:
    def inject(run: LiveRun) -> Expected:
        node, agent = run.agent(among)
        if how == "DOWN":
            run.host.set_down(node)
        elif how == "cut":
            run.host.set_link(node, "down")
        else:
            agent.kill()
        # The run must not end before it has noticed the loss.
        wait_for(lambda: (view := run.host.view()).earlier_failures or not view.live, 60, 0.1)
        return Expected("succeeded", node)

    return inject


def _lose_the_first_node(run: LiveRun) -> Expected:
    run.host.set_down(NODES[0])
    return Expected("failed", NODES[0])


def _break_a_gpu(run: LiveRun) -> Expected:
    worker = run.random.randrange(len(NODES))
    process = run.task(f"worker-{worker}")
    run.host.set_card(NODES[worker], "sick_0")
    process.send_signal(RAISE)
    return Expected("succeeded", NODES[worker])


def _kill_the_sidecar(run: LiveRun) -> Expected:
    pid = wait_for(lambda: next((t.pid for t in run.host.view().sidecars.values()), None))
    run.host.process(pid).kill()
    return Expected("succeeded")


def _kill_the_evaluator(run: LiveRun) -> Expected:
    run.task("evaluator-0").kill()
    wait_for(lambda: run.host.view().tasks["evaluator-0"].ended)
    run.finish()  # The training goes on without it.
    return Expected("failed", "evaluator-0")


def _restart(run: LiveRun) -> Expected:
    is_done = run.host.psboot("restart", "x").code == 0 and run.host.view().attempt == 1
    return Expected("succeeded" if is_done else "restarted")


def _restart_on_hold(run: LiveRun) -> Expected:
    victim = run.worker()
    run.task(victim).send_signal(RAISE)
    wait_for(lambda: run.host.view().holds_until, every=0.1)
    return _restart(run)._replace(culprit=victim)


def _look_at_stacks(run: LiveRun) -> Expected:
    run.host.psboot("stacks", "x")
    return Expected("succeeded")


def _kill_a_trials_worker(run: LiveRun) -> Expected:
    def killed() -> bool:
        running = [task for task in run.host.view().tasks.values() if task.active]
        try:
            run.host.process(run.random.choice(running).pid).kill()
        except (IndexError, psutil.NoSuchProcess):
            return not run.host.view().live
        return True

    wait_for(killed)
    return Expected("succeeded")


RECOVERY_KINDS = {
    "worker dies, restarts alone": Kind(
        _kill_a_non_chief, ("--max_worker_restarts=1",), trainer="independent"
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
    "GPU asks for a reset, spare": Kind(_break_a_gpu, _SPARE, _RUNNING),
    "sidecar killed": Kind(_kill_the_sidecar, (_SIDECAR,)),
    "evaluator killed": Kind(
        _kill_the_evaluator, ("--evaluator",), _BEFORE_THE_END, trainer="independent"
    ),
    "psboot restart": Kind(_restart, (_SIDECAR,), _RUNNING),
    "worker raises, hold, restart": Kind(_restart_on_hold, ("--hold=60", "--detach"), _RUNNING),
    "psboot stacks": Kind(_look_at_stacks),
    "sweep, node DOWN": Kind(_lose_a_node("DOWN"), ("--min_nodes=1",), _RUNNING, trainer="sweep"),
    "sweep, a trial's worker killed": Kind(
        _kill_a_trials_worker,
        ("--framework=plain", "--workers_per_trial=3", "--jobs_per_gpu=3", "--max_restarts=1"),
        _RUNNING,
        trainer="sweep",
    ),
}
