"""Collecting what has gone wrong in one gang, to detect a hang and to name the root cause."""

import signal
from collections.abc import Callable, Collection, Iterable, Mapping

from psboot.base.text import counted
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import Evidence, Suspect
from psboot.coordinator.shared.state import SharedState
from psboot.coordinator.watching.training_watch import TrainingWatch
from psboot.plan.tasks import Task
from psboot.protocol import events
from psboot.protocol.messages import StillWaiting, TaskExited
from psboot.runs.hints import lost_a_peer, waited_in_vain

_KILLED_BY_TERM = (-signal.SIGTERM, 128 + signal.SIGTERM)
_WAITING_BREAK_SECONDS = 35


class FailureTracker:
    """The evidence about a gang's tasks. The silence of the `watched` ones can mean a hang."""

    def __init__(
        self, state: SharedState, tasks: Mapping[str, Task], watched: Iterable[str]
    ) -> None:
        self.suspects: list[Suspect] = []
        # The tasks that exited with 0 by themselves, in that order.
        self.finished: list[Task] = []
        self.steps: dict[str, int] = {}
        self._state, self._tasks = state, tasks
        self._last_active = dict.fromkeys(watched, state.now)
        self._hung_at: float | None = None
        self._hang_words, self._has_timed_out = "", False
        # When it was first and last said of each server that a task waits for it.
        self._awaited: dict[str, tuple[float, float]] = {}
        # The exits of a hung gang, which say where each task stood.
        self._dumps: list[TaskExited] = []
        # The tasks that were asked to stop, but may have been failing already.
        self._dying: dict[str, Suspect] = {}

    def saw_activity(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._last_active:
                self._last_active[name] = self._state.now

    def detect_hang(self, nodes: Collection[str], watch: TrainingWatch) -> bool:
        """Tell whether --hang_timeout has passed without a sign of life, and note it if so."""
        state, limit = self._state, self._state.settings.hang_timeout
        if limit is None or not self._last_active:
            return False
        since, missing = max(self._last_active.values()), "output or progress"
        if state.settings.learns_hang_timeout:
            limit, since = watch.pause_limit, max(since, watch.pauses.last_work)
            if watch.goes_by_steps:
                since, missing = watch.pauses.last_work, "step"
        # Activity is reported with the next heartbeat, so allow for two of those.
        deadline = since + limit + 2 * state.settings.heartbeat_interval
        # A silent node is a matter for --node_timeout.
        if state.clock.has_passed(deadline) and not any(map(state.is_overdue, nodes)):
            self._hung_at, self._hang_words = state.now, f"no {missing} for {limit:g} s"
        return self._hung_at is not None

    def detect_missing_rank(self) -> bool:
        """Tell whether all that has failed had waited for a task that still runs, and note it if so."""
        lines = [line for suspect in self.suspects for line in suspect.failure.last_lines]
        if waited_in_vain(lines) and all(s.evidence is Evidence.FOLLOWER for s in self.suspects):
            self._hung_at, self._hang_words = self._state.now, "a collective timed out"
            self._has_timed_out = True
        return self._has_timed_out

    def take_waiting(self, waiting: StillWaiting) -> Suspect | None:
        """Return a suspect once a server has been waited for, without a break, for --ready_timeout."""
        now, settings = self._state.now, self._state.settings
        since, last = self._awaited.get(waiting.awaited, (now, now))
        since = since if now < last + _WAITING_BREAK_SECONDS else now
        self._awaited[waiting.awaited] = since, now
        awaited = (t for t in self._tasks.values() if f"{t.role}-{t.index}" == waiting.awaited)
        if now - since >= settings.ready_timeout and (task := next(awaited, None)):
            return Suspect(now, blame.absent_server_failure(settings, task, waiting.task))
        return None

    def suspect_for(self, exited: TaskExited, what: str = "") -> Suspect:
        """Describe the exit of a task that nobody asked to stop. `what` replaces its exit code."""
        settings, task = self._state.settings, self._tasks[exited.task]
        if what:
            return Suspect(self._time_of(exited), blame.task_failure(settings, task, exited, what))
        return blame.task_suspect(settings, task, exited, self._time_of(exited))

    def add_stopped(self, exited: TaskExited) -> None:
        """Take the exit of a task that was asked to stop."""
        settings, task = self._state.settings, self._tasks[exited.task]
        if self._hung_at is not None:
            self._dumps.append(exited)
        elif dying := blame.dying_suspect(settings, task, exited, self._time_of(exited)):
            self._dying[exited.task] = dying

    def conclude(self, record: Callable[[events.Event], None]) -> events.Failure | None:
        """Pick the root cause. If that task was recorded as stopped, `record` corrects that."""
        suspects = list(self.suspects)
        if self._has_timed_out:  # A rank that has given up waiting is not the one that never came.
            self._dumps = [
                dump
                for dump in self._dumps
                if dump.task in self._last_active
                and not (waited_in_vain(dump.last_lines) or lost_a_peer(dump.last_lines, 1))
            ]
        if self._hung_at is not None and (self._dumps or not self._has_timed_out):
            suspects.append(Suspect(self._hung_at, self._hang_failure()))
        if not suspects:
            return None
        # A lost node or a hang needs no slow task to explain it.
        dying = self._dying if all(s.failure.kind == "task" for s in suspects) else {}
        failure = blame.root_cause([*suspects, *dying.values()])
        if self._state.is_interrupted and failure.exit_code in _KILLED_BY_TERM:
            return None  # Slurm's signal reached the task before it reached the agent.
        for name, suspect in dying.items():
            if suspect.failure.reason == failure.reason:
                record(events.TaskEnded(name, "failed", failure.exit_code))
        settings = self._state.settings
        return blame.with_early_exits(settings, failure, self.finished, len(self._tasks))

    def _time_of(self, exited: TaskExited) -> float:
        return self._state.coordinator_time(self._tasks[exited.task].node, exited.time)

    def _hang_failure(self) -> events.Failure:
        if not self._dumps:
            tasks = counted(len(self._tasks), "task")
            return events.Failure("hang", f"hung: none of {tasks} could be asked for its stacks")
        # Among equals, the first task is named, whichever node answered first.
        self._dumps.sort(
            key=lambda dump: (self._tasks[dump.task].role, self._tasks[dump.task].index)
        )
        dump = blame.straggler(self._dumps, self.steps, self._last_active)
        limit = "the collective's timeout" if self._has_timed_out else "--hang_timeout"
        task = self._tasks[dump.task]
        return blame.hang_failure(self._state.settings, task, dump, self._hang_words, limit)
