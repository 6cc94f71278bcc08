"""Runs all tasks together: the chief gate, the done rule and restarts."""

import math
import signal

from psboot.base.text import counted
from psboot.coordinator import blame
from psboot.coordinator.backoff import QUICK_SECONDS, backoff_seconds
from psboot.coordinator.blame import Evidence, Suspect
from psboot.coordinator.lingering import IDLE_SECONDS, Lingerers
from psboot.coordinator.shutdown import Shutdown
from psboot.coordinator.state import SharedState
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of, place_tasks
from psboot.plan.tasks import Task
from psboot.protocol import events, messages
from psboot.runs.view import RunView

# How long a failure that looks like an effect waits for its cause to show.
SETTLE_SECONDS = 2
_BY_TERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


class _Attempt:
    """The state of one start of all tasks."""

    def __init__(self, state: SharedState, number: int) -> None:
        settings, framework = state.settings, framework_of(state.settings)
        self.number = number
        self.began = state.now
        self.tasks = {
            task.name: task for task in place_tasks(settings, state.nodes.usable_reports())
        }
        self.held = framework.chief if settings.synchronous else ""
        self.unready = self.tasks.keys() - {self.held} if self.held else set()
        self.alive = self.tasks.keys() - {self.held}
        # The drivers that have not exited; a held chief is one.
        self.drivers = {name for name, task in self.tasks.items() if framework.role_of(task).drives}
        self.last_active = {
            name: state.now
            for name, task in self.tasks.items()
            if not framework.role_of(task).is_passive
        }
        self.steps: dict[str, int] = {}
        self.suspects: list[Suspect] = []
        # Tasks that were told to stop, but may have been failing already.
        self.dying: list[Suspect] = []
        self.leavers: list[Task] = []
        self.lingerers: Lingerers | None = None
        self.alone_at = math.inf
        self.dumps: list[messages.TaskExited] | None = None
        self.hung_at = math.inf
        self.succeeded = False
        self.deadlines = {"ready": state.now + settings.ready_timeout} if self.held else {}
        self.shutdown = Shutdown(state, number)


class ClusterPolicy:
    """The policy of tasks that run together. `past` is the run so far."""

    def __init__(self, state: SharedState, past: RunView) -> None:
        self.outcome: events.Outcome | None = None
        self._state = state
        self._settings = state.settings
        self._chief = framework_of(state.settings).chief
        self._restarts_left = state.settings.max_restarts
        self._interrupted = False
        self._quick_failures = 0
        self._restart_at: float | None = None
        self._attempt = _Attempt(state, past.attempt + 1)

    def start(self) -> None:
        state, attempt = self._state, self._attempt
        tasks = tuple(attempt.tasks.values())
        state.record(events.AttemptStarted(attempt.number, tasks, attempt.held))
        state.broadcast(cluster_of(self._settings, tasks))
        by_node: dict[str, list[Task]] = {}
        for task in tasks:
            by_node.setdefault(task.node, []).append(task)
        for node, own in by_node.items():
            state.send(node, messages.Start(attempt.number, tuple(own), attempt.held))
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        attempt = self._attempt
        if getattr(message, "attempt", attempt.number) != attempt.number:
            return
        match message:
            case messages.Heartbeat():
                for name in message.active:
                    if name in attempt.last_active:
                        attempt.last_active[name] = self._state.now
                if attempt.lingerers:
                    attempt.lingerers.heard(message)
            case events.TaskStarted():
                self._state.record(message)
            case events.TaskReady() if message.task in attempt.alive:
                self._state.record(message)
                attempt.unready.discard(message.task)
            case events.Progress():
                attempt.steps[message.task] = message.step
            case messages.TaskExited() if message.task in attempt.alive:
                self._exited(attempt.tasks[message.task], message)
            case messages.Frozen():
                attempt.shutdown.frozen(node)
            case messages.Cleared():
                attempt.shutdown.cleared(node, message)
        self._advance()

    def tick(self) -> None:
        attempt, now = self._attempt, self._state.now
        due = {name for name, deadline in attempt.deadlines.items() if now > deadline}
        if attempt.shutdown.begun:
            if stuck := attempt.shutdown.tick():
                self.fail(stuck)
        elif "settle" in due:
            self._stop()
        elif "ready" in due:
            self._not_ready_in_time()
        elif self._is_hung():
            attempt.dumps, attempt.hung_at = [], now
            attempt.shutdown.begin_with_stacks()
        elif attempt.lingerers and not attempt.suspects:
            attempt.lingerers.stop_idle(attempt.drivers)
        elif now > attempt.alone_at and not attempt.suspects:
            attempt.alone_at = math.inf
            note = f"only {self._chief} is still running: the other workers have finished"
            self._state.record(events.Note(note))
        self._advance()

    def extend_deadlines(self, seconds: float) -> None:
        attempt = self._attempt
        attempt.shutdown.deadline += seconds
        busy = attempt.lingerers.last_busy if attempt.lingerers else {}
        for times in (attempt.deadlines, attempt.last_active, busy):
            times.update({name: time + seconds for name, time in times.items()})

    def interrupt(self, cause: str) -> None:
        attempt = self._attempt
        if cause == "signal" and not (attempt.lingerers and attempt.lingerers.dismissed):
            # Slurm's TERM can reach the workers first, and they may exit 0 on it.
            attempt.succeeded = False
        self._interrupted = True
        if cause == "kill":
            attempt.shutdown.clear()
        self._stop()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        attempt = self._attempt
        self._restarts_left = 0
        if self._restart_at is not None:  # The last attempt's failure has been dealt with.
            self._restart_at = None
            attempt.suspects, attempt.dying, attempt.leavers = [], [], []
        self._suspect(suspect)
        self._stop()
        gone = {
            name
            for name in attempt.alive
            if attempt.tasks[name].node not in self._state.nodes.heard
        }
        attempt.alive -= gone
        attempt.drivers -= gone
        attempt.shutdown.forget_lost_nodes()
        self._advance()

    def _exited(self, task: Task, exited: messages.TaskExited) -> None:
        attempt, state = self._attempt, self._state
        attempt.alive.discard(task.name)
        attempt.drivers.discard(task.name)
        time, code = state.own_time(task.node, exited.time), exited.exit_code
        if exited.asked:
            state.record(events.TaskEnded(task.name, "stopped", code))
            if attempt.dumps is not None:
                attempt.dumps.append(exited)
            elif attempt.lingerers and task.name in attempt.lingerers.dismissed:
                self._succeed_if_done()
            elif dying := blame.dying_suspect(self._settings, task, exited, time):
                attempt.dying.append(dying)
            return
        state.record(events.TaskEnded(task.name, "failed" if code else "succeeded", code))
        if code:
            self._suspect(blame.task_suspect(self._settings, task, exited, time))
        elif task.name in attempt.unready:
            what = f"exited before it was ready (--ready={self._settings.ready})"
            self._suspect(Suspect(time, blame.task_failure(self._settings, task, exited, what)))
        else:
            attempt.leavers.append(task)
            self._succeed_if_done()
            if not attempt.shutdown.begun:
                self._left_before_the_others(task)

    def _succeed_if_done(self) -> None:
        attempt = self._attempt
        if not attempt.drivers and not attempt.shutdown.begun and not attempt.suspects:
            attempt.succeeded = True
            attempt.shutdown.clear()

    def _left_before_the_others(self, task: Task) -> None:
        attempt, state, framework = self._attempt, self._state, framework_of(self._settings)
        if not framework.role_of(task).drives:
            note = f"{task.name} on {task.node} exited with code 0, while others may still need it"
            state.record(events.Note(note))
        elif task.name == self._chief and (framework.has_ps or self._settings.synchronous):
            left = [each for name, each in attempt.tasks.items() if name in attempt.drivers]
            attempt.lingerers = Lingerers(state, left)
        elif attempt.drivers == {self._chief}:
            # A chief that only writes its last checkpoint is not worth a word.
            attempt.alone_at = state.now + SETTLE_SECONDS

    def _suspect(self, suspect: Suspect) -> None:
        attempt = self._attempt
        if attempt.succeeded or self._interrupted:
            return
        attempt.suspects.append(suspect)
        if suspect.evidence is Evidence.FOLLOWER and attempt.alive:
            attempt.deadlines.setdefault("settle", self._state.now + SETTLE_SECONDS)
        else:
            self._stop()

    def _not_ready_in_time(self) -> None:
        late = [task for name, task in self._attempt.tasks.items() if name in self._attempt.unready]
        failure = blame.unready_failure(self._settings, late)
        self._suspect(Suspect(self._state.now, failure))

    def _is_hung(self) -> bool:
        attempt, state = self._attempt, self._state
        if self._settings.hang_timeout is None or attempt.held or attempt.deadlines:
            return False
        if attempt.lingerers and self._is_winding_down(attempt.lingerers):
            return False
        # A silent node is a matter for --node_timeout.
        quiet = state.is_hung(max(attempt.last_active.values()))
        return quiet and not any(map(state.is_overdue, state.nodes.heard))

    def _is_winding_down(self, lingerers: Lingerers) -> bool:
        """Tell whether the idle rule, rather than --hang_timeout, has the say."""
        is_early = self._state.now <= lingerers.since + IDLE_SECONDS + SETTLE_SECONDS
        return is_early or self._attempt.drivers <= lingerers.dismissed

    def _stop(self) -> None:
        self._attempt.drivers.discard(self._attempt.held)
        self._attempt.shutdown.begin()

    def _advance(self) -> None:
        attempt = self._attempt
        if attempt.shutdown.begun:
            if not (attempt.drivers if attempt.dumps is None else attempt.alive):
                attempt.shutdown.clear()
            if attempt.shutdown.complete and not self.outcome:
                self._conclude()
        elif attempt.held and not attempt.unready and not attempt.suspects:
            self._state.send(attempt.tasks[attempt.held].node, messages.Release())
            attempt.alive.add(attempt.held)
            attempt.last_active[attempt.held] = self._state.now
            attempt.held = ""
            del attempt.deadlines["ready"]

    def _conclude(self) -> None:
        attempt = self._attempt
        if attempt.dumps is not None:
            attempt.suspects.append(Suspect(attempt.hung_at, self._hang_failure(attempt.dumps)))
            attempt.dumps = None
        if attempt.succeeded or not attempt.suspects:
            self.outcome = events.Outcome("succeeded" if attempt.succeeded else "interrupted")
            return
        if self._restart_at is None:
            failure = self._root_cause()
            if self._restarts_left and not self._interrupted:
                self._plan_restart(failure)
            elif self._interrupted and (self._restarts_left or failure.exit_code in _BY_TERM):
                self.outcome = events.Outcome("interrupted")
            else:
                self.outcome = events.Outcome("failed", failure)
        elif self._interrupted:
            self.outcome = events.Outcome("interrupted")
        if (
            self._restart_at is not None
            and self._state.now >= self._restart_at
            and not self.outcome
        ):
            self._restart_at, self._attempt = None, _Attempt(self._state, attempt.number + 1)
            self.start()

    def _root_cause(self) -> events.Failure:
        attempt = self._attempt
        # A lost node needs no slow culprit to explain it.
        dying = attempt.dying if all(s.failure.kind == "task" for s in attempt.suspects) else []
        failure = blame.root_cause([*attempt.suspects, *dying])
        name = f"{failure.role}-{failure.task}"
        if any((s.failure.role, s.failure.task) == (failure.role, failure.task) for s in dying):
            self._state.record(events.TaskEnded(name, "failed", failure.exit_code))
        return blame.with_early_leavers(
            self._settings, failure, attempt.leavers, len(attempt.tasks)
        )

    def _plan_restart(self, failure: events.Failure) -> None:
        state = self._state
        is_quick = state.now - self._attempt.began < QUICK_SECONDS
        self._quick_failures = self._quick_failures + 1 if is_quick else 0
        self._restarts_left -= 1
        wait = backoff_seconds(self._quick_failures)
        self._restart_at = state.now + wait
        state.record(events.Restarting(failure, wait))

    def _hang_failure(self, dumps: list[messages.TaskExited]) -> events.Failure:
        attempt = self._attempt
        if not dumps:
            tasks = counted(len(attempt.tasks), "task")
            return events.Failure("hang", f"hung: none of {tasks} could be asked for its stacks")
        dump = blame.straggler(dumps, attempt.steps, attempt.last_active)
        return blame.hang_failure(self._settings, attempt.tasks[dump.task], dump)
