"""Runs a `psboot.Executor` in the coordinator, as a sweep whose trials are long-lived workers.

It keeps a worker in each slot, and relays calls and results between the workers and the caller.
When a worker ends, it tells the caller whether the call is to blame.
"""

import signal
from collections import Counter

from msgspec import Struct

from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Suspect
from psboot.coordinator.shared.membership import NodeState
from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.sweeps.device_health import Device
from psboot.coordinator.sweeps.sweep_policy import DYING_NODE_SECONDS, SweepPolicy
from psboot.coordinator.sweeps.trial_run import TrialRun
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


class ExecutorPolicy(SweepPolicy):
    """Keeps a worker in each slot, and passes messages between the workers and the caller."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        super().__init__(state, past)
        self._ready: dict[str, _Worker] = {}
        self._ended: dict[str, _Worker] = {}
        self._failed_starts: Counter[int] = Counter()
        self._is_closed = False
        self._unlogged_counts: events.CallCounts | None = None
        self._began = self._next_counts = state.now

    def receive(self, node: str, message: messages.Message) -> None:
        state = self._state
        match message:
            case calls.Calls():
                if (worker := self._ready.get(message.worker)) and not self._is_stopping:
                    state.send(worker.node, message)
            case calls.Results():
                state.to_caller.append(message)
            case calls.WorkerReady():
                run = self._running.get(message.worker.partition(" ")[0])
                if run and _id_of(run) == message.worker:
                    self._ready[message.worker] = _Worker(node)
                    state.to_caller.append(message)
            case calls.WorkerLeft():
                if worker := self._ended.get(message.worker) or self._ready.get(message.worker):
                    worker.left = message
            case events.CallCounts():
                self._unlogged_counts = message
            case calls.Close():
                self._is_closed = not self._is_stopping
                self.interrupt("cancel")
            case _:
                super().receive(node, message)
        self._report_ended_workers()

    def tick(self) -> None:
        super().tick()
        self._report_ended_workers()
        if self._state.now >= self._next_counts:
            self._log_counts()

    def restart(self) -> None:
        """Do nothing: the calls bring their code with them."""

    def _advance(self) -> None:
        # With no slot left, the one worker that cannot start makes the sweep fail.
        while len(self._unfinished) < max(len(self._pool.slots), 1):
            number = len(self._trials)
            self._trials[number] = Trial(number, f"worker-{number}", {})
            self._unfinished.add(number)
            self._queue.restart(self._trials[number], self._state.now)
        super()._advance()

    def _take_end(self, run: TrialRun, failure: events.Failure | None, _device: Device) -> None:
        state, number = self._state, run.trial.number
        self._pool.health.stopped(number)
        if run.gang.succeeded:  # A worker never ends by itself.
            task = run.gang.tasks[run.name]
            failure = blame.task_failure(state.settings, task, run.exits[0])
        if run.gpu_faults():
            failure = None
        if run.gang.lost_node or run.gpu_faults() or run.has_left_processes:
            self._unfinished.discard(number)  # Its slot is gone.
        else:
            self._queue.restart(run.trial, state.now)
        if worker := self._ready.pop(_id_of(run), None):
            self._ended[_id_of(run)], worker.failure = worker, failure
            del self._failed_starts[number]
            was_killed = failure and failure.exit_code in (-signal.SIGKILL, -signal.SIGTERM)
            if was_killed and worker.node != state.nodes.names[0]:
                worker.counts_at = state.now + DYING_NODE_SECONDS
        elif failure:
            self._failed_starts[number] += 1
            if self._failed_starts[number] >= _MAX_FAILED_STARTS and not self._is_stopping:
                self._fatal.append(Suspect(state.now, failure))
                self._is_stopping = True
                for other in self._running.values():
                    other.gang.stop()

    def _report_ended_workers(self) -> None:
        """Tell the caller of each worker's end, once it is clear whether its call is to blame."""
        state = self._state
        for name, worker in list(self._ended.items()) if not self._is_stopping else ():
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

    def _conclude(self) -> events.Outcome:
        self._log_counts()
        return events.Outcome("succeeded") if self._is_closed else super()._conclude()


def _id_of(run: TrialRun) -> str:
    return calls.worker_id(run.name, run.gang.attempt)
