"""Runs a `psboot.Executor` in the coordinator, on trials that are long-lived workers.

It keeps a worker in each slot, and relays calls and results between the workers and the caller.
When a worker ends, it tells the caller whether the call is to blame.
"""

import itertools
import signal
from collections import Counter, deque

from msgspec import Struct

from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.membership import NodeState
from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.sweeps.device_health import Device
from psboot.coordinator.sweeps.sweep_policy import DYING_NODE_SECONDS
from psboot.coordinator.sweeps.trial_run import TrialRun
from psboot.coordinator.sweeps.trial_runner import TrialRunner
from psboot.plan.trials import Trial
from psboot.protocol import calls, events, messages
from psboot.runs.view import RunView

# The run fails once a worker has ended this often in a row before it could take a call.
_MAX_FAILED_STARTS = 3


class _Worker(Struct):
    """A worker that the caller knows of."""

    node: str
    # The agent's report of its end, which follows the exit of its task.
    left: calls.WorkerLeft | None = None
    # Why it ended, unless its node or its GPU is to blame.
    failure: events.Failure | None = None
    # The failure counts only once the node has been heard from at this time.
    counts_at: float = 0


class ExecutorPolicy:
    """Keeps a worker in each slot, and passes messages between the workers and the caller."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state, self._runner = state, TrialRunner(state, past, self._take_end)
        # The numbers of the workers that are to start again, and those that are still unused.
        self._stopped: deque[int] = deque()
        self._numbers = itertools.count()
        self._ready: dict[str, _Worker] = {}
        self._ended: dict[str, _Worker] = {}
        self._failed_starts: Counter[int] = Counter()
        self._is_closed = False
        self._unlogged_counts: events.CallCounts | None = None
        self._began = self._next_counts = state.now

    def start(self) -> None:
        self._state.record(events.AttemptStarted(self._runner.attempt, ()))
        self._runner.services.start()
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        state = self._state
        match message:
            case calls.Calls():
                if (worker := self._ready.get(message.worker)) and not self._runner.is_stopping:
                    state.send(worker.node, message)
            case calls.Results():
                state.to_caller.append(message)
            case calls.WorkerReady():
                run = self._runner.running.get(message.worker.partition(" ")[0])
                if run and _id_of(run) == message.worker:
                    self._ready[message.worker] = _Worker(node)
                    state.to_caller.append(message)
            case calls.WorkerLeft():
                if worker := self._ended.get(message.worker) or self._ready.get(message.worker):
                    worker.left = message
            case events.CallCounts():
                self._unlogged_counts = message
            case calls.Close():
                self._is_closed = not self._runner.is_stopping
                self.interrupt("cancel")
            case _ if self._runner.receive(node, message):
                self._advance()
        self._report_ended_workers()

    def tick(self) -> None:
        self._runner.tick()
        self._advance()
        self._report_ended_workers()
        if self._state.now >= self._next_counts:
            self._log_counts()

    def restart(self) -> None:
        """Do nothing: the calls bring their code with them."""

    def interrupt(self, cause: str) -> None:
        self._runner.interrupt(cause)
        self._advance()

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:  # noqa: ARG002
        self._runner.node_left(suspect)
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        self._runner.fail(suspect)
        self._advance()

    def _advance(self) -> None:
        runner = self._runner
        if runner.may_start:
            runner.fill(self._next_worker)
            if not runner.pool.slots:
                runner.give_up_for_lack_of_slots()
        if runner.is_stopping and not (runner.running or self.outcome) and runner.clean_up():
            self._log_counts()
            unfinished = runner.close()
            self.outcome = events.Outcome("succeeded") if self._is_closed else unfinished

    def _next_worker(self, device: Device) -> Trial | None:
        if not self._runner.pool.health.takes_work(device, self._state.now):
            return None
        number = self._stopped.popleft() if self._stopped else next(self._numbers)
        return Trial(number, f"worker-{number}", {})

    def _take_end(self, run: TrialRun, failure: events.Failure | None, _device: Device) -> None:
        state, number = self._state, run.trial.number
        self._runner.pool.health.stopped(number)
        if run.gang.succeeded:  # A worker never ends by itself.
            task = run.gang.tasks[run.name]
            failure = blame.task_failure(state.settings, task, run.exits[0])
        if run.gpu_faults():
            failure = None
        if not (run.gang.lost_node or run.gpu_faults() or run.has_left_processes):
            self._stopped.append(number)  # Otherwise its slot is gone.
        if worker := self._ready.pop(_id_of(run), None):
            self._ended[_id_of(run)], worker.failure = worker, failure
            del self._failed_starts[number]
            was_killed = failure and failure.exit_code in (-signal.SIGKILL, -signal.SIGTERM)
            if was_killed and worker.node != state.nodes.names[0]:
                worker.counts_at = state.now + DYING_NODE_SECONDS
        elif failure:
            self._failed_starts[number] += 1
            if self._failed_starts[number] >= _MAX_FAILED_STARTS and not self._runner.is_stopping:
                self._runner.give_up(failure)

    def _report_ended_workers(self) -> None:
        """Tell the caller of each worker's end, once it is clear whether its call is to blame."""
        state = self._state
        for name, worker in list(self._ended.items()) if not self._runner.is_stopping else ():
            if state.nodes.state_of(worker.node) is NodeState.LOST:
                if worker.node in state.maybe_writing:  # Its call may still be running.
                    continue
                state.to_caller.append(calls.WorkerLeft(name))
            elif worker.left and state.nodes.heard[worker.node] >= worker.counts_at:
                state.to_caller.append(calls.WorkerLeft(name, worker.left.call, worker.failure))
            else:
                continue
            del self._ended[name]

    def _log_counts(self) -> None:
        """Log the caller's counts ever more rarely, so that a week of them stays small."""
        now = self._state.now
        if self._unlogged_counts:
            self._state.record(self._unlogged_counts)
            self._unlogged_counts = None
            self._next_counts = now + min(60, (now - self._began) / 200)


def _id_of(run: TrialRun) -> str:
    return calls.worker_id(run.name, run.gang.attempt)
