"""Runs all tasks together: the chief gate, the done rule and restarts."""

import math
import signal

from psboot.control import blame, messages
from psboot.control.blame import Suspect
from psboot.control.crew import Crew
from psboot.control.shutdown import Shutdown
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of, place_tasks
from psboot.plan.tasks import Task
from psboot.runs import events
from psboot.text import counted, listed

# How long workers may go on after a synchronous chief has succeeded.
LINGER_SECONDS = 60
# How long a failure that looks like an effect waits for its cause to show.
SETTLE_SECONDS = 2
_BY_TERM = (-signal.SIGTERM, 128 + signal.SIGTERM)


class _Attempt:
    """The state of one start of all tasks."""

    def __init__(self, crew: Crew, number: int) -> None:
        settings, framework = crew.settings, framework_of(crew.settings)
        self.number = number
        self.tasks = {task.name: task for task in place_tasks(settings, crew.ordered_reports())}
        self.held = framework.chief if settings.synchronous else ""
        self.unready = self.tasks.keys() - {self.held} if self.held else set()
        self.alive = self.tasks.keys() - {self.held}
        # The drivers that have not exited; a held chief is one.
        self.drivers = {name for name, task in self.tasks.items() if task.role == framework.driver}
        self.last_active = {n: crew.now for n, task in self.tasks.items() if task.role != "ps"}
        self.steps: dict[str, int] = {}
        self.suspects: list[Suspect] = []
        self.dumps: list[messages.TaskExited] | None = None
        self.hung_at = math.inf
        self.succeeded = False
        self.outstayed = False
        self.deadlines = {"ready": crew.now + settings.ready_timeout} if self.held else {}
        self.shutdown = Shutdown(crew, number)


class ClusterPolicy:
    """The policy of every framework."""

    def __init__(self, crew: Crew, first_attempt: int) -> None:
        self.outcome: events.Outcome | None = None
        self._crew = crew
        self._settings = crew.settings
        self._chief = framework_of(crew.settings).chief
        self._restarts_left = crew.settings.max_restarts
        self._interrupted = False
        self._attempt = _Attempt(crew, first_attempt)

    def start(self) -> None:
        crew, attempt = self._crew, self._attempt
        tasks = tuple(attempt.tasks.values())
        crew.record(events.AttemptStarted(attempt.number, tasks, attempt.held))
        crew.broadcast(cluster_of(self._settings, tasks))
        by_node: dict[str, list[Task]] = {}
        for task in tasks:
            by_node.setdefault(task.node, []).append(task)
        for node, own in by_node.items():
            crew.send(node, messages.Start(attempt.number, tuple(own), attempt.held))
        self._advance()

    def receive(self, node: str, message: messages.Message) -> None:
        attempt = self._attempt
        if getattr(message, "attempt", attempt.number) != attempt.number:
            return
        match message:
            case messages.Heartbeat():
                for name in message.active:
                    if name in attempt.last_active:
                        attempt.last_active[name] = self._crew.now
            case events.TaskStarted():
                self._crew.record(message)
            case events.TaskReady() if message.task in attempt.alive:
                self._crew.record(message)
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
        attempt, now = self._attempt, self._crew.now
        due = {name for name, deadline in attempt.deadlines.items() if now > deadline}
        if attempt.shutdown.begun:
            if stuck := attempt.shutdown.tick():
                self.fail(stuck)
        elif "settle" in due:
            self._stop()
        elif "ready" in due:
            self._not_ready_in_time()
        elif "linger" in due:
            attempt.succeeded = attempt.outstayed = not attempt.suspects
            stuck_workers = listed(sorted(attempt.drivers))
            note = f"stopping {stuck_workers}: still running a minute after the chief succeeded"
            self._crew.record(events.Note(note))
            self._stop()
        elif self._is_hung():
            attempt.dumps, attempt.hung_at = [], now
            attempt.shutdown.begin_with_stacks()
        self._advance()

    def excuse(self, seconds: float) -> None:
        attempt = self._attempt
        attempt.shutdown.deadline += seconds
        for times in (attempt.deadlines, attempt.last_active):
            times.update({name: time + seconds for name, time in times.items()})

    def interrupt(self, cause: str) -> None:
        attempt = self._attempt
        if cause == "signal" and not attempt.outstayed:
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
        self._suspect(suspect)
        self._stop()
        gone = {name for name in attempt.alive if attempt.tasks[name].node not in self._crew.heard}
        attempt.alive -= gone
        attempt.drivers -= gone
        attempt.shutdown.forget_lost_nodes()
        self._advance()

    def _exited(self, task: Task, exited: messages.TaskExited) -> None:
        attempt, crew = self._attempt, self._crew
        attempt.alive.discard(task.name)
        attempt.drivers.discard(task.name)
        if exited.asked:
            crew.record(events.TaskEnded(task.name, "stopped", exited.exit_code))
            if attempt.dumps is not None:
                attempt.dumps.append(exited)
            return
        time = crew.own_time(task.node, exited.time)
        code = exited.exit_code
        crew.record(events.TaskEnded(task.name, "failed" if code else "succeeded", code))
        if code:
            self._suspect(blame.task_suspect(self._settings, task, exited, time))
        elif task.name in attempt.unready:
            what = f"exited before it was ready (--ready={self._settings.ready})"
            self._suspect(Suspect(time, blame.task_failure(self._settings, task, exited, what)))
        elif not attempt.drivers and not attempt.shutdown.begun and not attempt.suspects:
            attempt.succeeded = True
            attempt.shutdown.clear()
        elif task.name == self._chief and self._settings.synchronous:
            attempt.deadlines["linger"] = crew.now + LINGER_SECONDS

    def _suspect(self, suspect: Suspect) -> None:
        attempt = self._attempt
        if attempt.succeeded or self._interrupted:
            return
        attempt.suspects.append(suspect)
        if suspect.is_follower and attempt.alive:
            attempt.deadlines.setdefault("settle", self._crew.now + SETTLE_SECONDS)
        else:
            self._stop()

    def _not_ready_in_time(self) -> None:
        late = [task for name, task in self._attempt.tasks.items() if name in self._attempt.unready]
        failure = blame.unready_failure(self._settings, late)
        self._suspect(Suspect(self._crew.now, failure))

    def _is_hung(self) -> bool:
        attempt, crew = self._attempt, self._crew
        if self._settings.hang_timeout is None or attempt.held or attempt.deadlines:
            return False
        # A silent node is a matter for --node_timeout.
        quiet = crew.is_hung(max(attempt.last_active.values()))
        return quiet and not any(map(crew.is_overdue, crew.heard))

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
            self._crew.send(attempt.tasks[attempt.held].node, messages.Release())
            attempt.alive.add(attempt.held)
            attempt.last_active[attempt.held] = self._crew.now
            attempt.held = ""
            del attempt.deadlines["ready"]

    def _conclude(self) -> None:
        attempt = self._attempt
        if attempt.dumps is not None:
            attempt.suspects.append(Suspect(attempt.hung_at, self._hang_failure(attempt.dumps)))
        if attempt.succeeded or not attempt.suspects:
            self.outcome = events.Outcome("succeeded" if attempt.succeeded else "interrupted")
            return
        failure = blame.root_cause(attempt.suspects)
        if self._interrupted and (self._restarts_left or failure.exit_code in _BY_TERM):
            self.outcome = events.Outcome("interrupted")
        elif self._restarts_left:
            self._restarts_left -= 1
            self._crew.record(events.Restarting(failure))
            self._attempt = _Attempt(self._crew, attempt.number + 1)
            self.start()
        else:
            self.outcome = events.Outcome("failed", failure)

    def _hang_failure(self, dumps: list[messages.TaskExited]) -> events.Failure:
        attempt = self._attempt
        if not dumps:
            tasks = counted(len(attempt.tasks), "task")
            return events.Failure("hang", f"hung: none of {tasks} could be asked for its stacks")
        dump = blame.straggler(dumps, attempt.steps, attempt.last_active)
        return blame.hang_failure(self._settings, attempt.tasks[dump.task], dump)
