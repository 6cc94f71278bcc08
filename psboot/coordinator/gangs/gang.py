"""The life of a gang: a group of tasks that start, fail and stop together.

A cluster run has one gang for each attempt, and a sweep has one for each start of a trial.
"""

import enum
import math
from collections.abc import Callable, Iterable, Sequence

from psboot.base.errors import Refused
from psboot.coordinator.gangs.checkpoint_choice import LOADING_SECONDS, CheckpointChoice, any_failed
from psboot.coordinator.gangs.failure_tracker import FailureTracker
from psboot.coordinator.gangs.idle_workers import IdleWorkers
from psboot.coordinator.gangs.lone_restarts import LoneRestarts
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import SETTLE_SECONDS, Evidence, Suspect
from psboot.coordinator.shared.state import KILL_SECONDS, SIGNAL_SPREAD_SECONDS, SharedState
from psboot.coordinator.watching.training_watch import TrainingWatch
from psboot.plan.checkpoints import needs_checkpoint
from psboot.plan.frameworks import framework_of, is_asynchronous
from psboot.plan.layout import workers_by_node
from psboot.plan.roles import Exit, Stage
from psboot.plan.tasks import Checkpoints, Cluster, Task
from psboot.protocol import events, messages
from psboot.runs.hints import error_line

# How long a slow node may keep the others from saving their stacks.
FREEZE_SECONDS = 5
# How long slow storage may delay the verdict on a checkpoint that may be cut off.
SEARCH_SECONDS = 10
# How soon the agent of a lost node is seen to die, if that node is not cut off.
_DYING_SECONDS = 2


class Phase(enum.IntEnum):
    """Where a gang stands. It may skip phases, but it never goes back."""

    PREPARING = enum.auto()  # The checkpoint is being found.
    STARTING = enum.auto()  # Some tasks have started, and the rest wait until those are ready.
    RUNNING = enum.auto()
    EVALUATING = enum.auto()  # The training has succeeded, and the evaluator still runs.
    SETTLING = enum.auto()  # A task has lost a connection, and the cause may yet show.
    FREEZING = enum.auto()  # The gang has hung, and its tasks are being paused for their stacks.
    STOPPING = enum.auto()  # Tasks were asked to end, and have the grace to do so.
    KILLING = enum.auto()
    SEARCHING = enum.auto()  # It has failed, and the chief's node looks whether it had saved.
    OVER = enum.auto()


class Gang:
    """Supervises one start of some tasks, until all of them have ended.

    `record` takes the events about single tasks. A trial gives its own `cluster` spec.
    """

    def __init__(  # noqa: PLR0913
        self,
        state: SharedState,
        attempt: int,
        tasks: Sequence[Task],
        chief: str,
        record: Callable[[events.Event], None],
        *,
        checkpoints: CheckpointChoice,
        cluster: Cluster | None = None,
        lone_restarts: LoneRestarts | None = None,
    ) -> None:
        self._state, self._settings = state, state.settings
        self._framework = framework = framework_of(state.settings)
        self._chief, self._record, self._cluster = chief, record, cluster
        self._checkpoints = checkpoints
        # The exit code of each driver, which is None until it has exited.
        self._exit_codes: dict[str, int | None] = {}
        self._trainers_began = self._failed_at = self._grace = math.inf
        self._lone = lone_restarts or LoneRestarts(state)
        self.attempt, self.began = attempt, state.now
        self.tasks = {task.name: task for task in tasks}
        self.nodes = {task.node for task in tasks}
        self.phase, self._deadline = Phase.PREPARING, math.inf
        self.succeeded = False
        # The failure of a node that the run goes on without, if that has ended this gang.
        self.lost_node: events.Failure | None = None
        self.alive: set[str] = set()

        roles = {name: framework.role_of(task) for name, task in self.tasks.items()}
        self._evaluators = {name for name, role in roles.items() if role.is_observer}
        # The drivers that have yet to finish, including a held chief and one about to restart.
        self._drivers = {name for name, role in roles.items() if role.drives}
        # The tasks whose readiness, freezing or exit will end the current phase.
        self._awaited: set[str] = set()
        # The tasks that have yet to start, each with its stage.
        self._unstarted = {name: role.stage for name, role in roles.items()}
        if state.settings.synchronous and chief in self._drivers:
            self._unstarted[chief] = Stage.LAST
        self.held = chief if self._unstarted[chief] is Stage.LAST else ""
        self._has_drivers, self._workers = bool(self._drivers), workers_by_node(tasks)
        self._checkpoint = ""
        # An evaluator's failure, which counts only once the training has succeeded.
        self._evaluator_failures: list[Suspect] = []
        # A node that the gang goes on without, and the time by which its tasks must be seen dead.
        self._left_node: tuple[Suspect, float] | None = None
        self.has_saved = False
        self._locating_alone: set[str] = set()
        # The tasks that were stopped while the others go on, and until when each is waited for.
        # Their exit codes do not count.
        self._dismissed: dict[str, float] = {}
        self._idle: IdleWorkers | None = None
        self._trained_at: float | None = None
        self._chief_alone_at = math.inf
        watched = [name for name, role in roles.items() if not role.is_passive]
        self._watch = TrainingWatch(state, checkpoints.trial, set(watched))
        self._failures = FailureTracker(state, self.tasks, watched)

    @property
    def is_trained(self) -> bool:
        """Tell whether all drivers have succeeded."""
        return self._trained_at is not None

    @property
    def last_step(self) -> int | None:
        return self._watch.step

    @property
    def follows_a_save(self) -> bool:
        """Tell whether the gang before this one has saved a checkpoint."""
        return self._checkpoints.follows_a_save

    def start(self, found: Checkpoints | None = None) -> None:
        """Start the tasks. Unless checkpoints have been `found`, the chief's node first looks."""
        if not needs_checkpoint(self._settings):
            self._begin("")
        elif found is None or self._checkpoints.skips:
            if self._settings.hang_timeout:
                self._enter(Phase.PREPARING, self._settings.ready_timeout)
            self._locate(self.tasks[self._chief])
        else:
            self._resume(found)
        self._advance()

    def receive(self, message: messages.Message) -> None:
        if getattr(message, "attempt", self.attempt) != self.attempt:
            return
        match message:
            case messages.Heartbeat():
                self._take_heartbeat(message)
            case events.TaskStarted():
                self._record(message)
            case events.TaskReady() if message.task in self.alive:
                self._record(message)
                if self.phase <= Phase.STARTING:
                    self._awaited.discard(message.task)
            case messages.Sample() | messages.DiskSpace() | events.GpuReport():
                self._take_measurement(message)
            case messages.StillWaiting() if suspect := self._failures.take_waiting(message):
                self._add_suspect(suspect)
            case messages.Located():
                self._take_checkpoint(message)
            case messages.Frozen() if self.phase is Phase.FREEZING:
                self._awaited.difference_update(message.tasks)
            case messages.TaskExited() if message.task in self.alive:
                self._take_exit(self.tasks[message.task], message)
        self._advance()

    def tick(self) -> None:
        if self._state.clock.has_passed(self._deadline):
            self._time_out()
        elif self.phase is Phase.RUNNING:
            self._watch_training()
        self._advance()

    def interrupt(self, cause: str) -> None:
        """Stop for a reason from outside: see `messages.Interrupt`."""
        state = self._state
        trained_at = -math.inf if self._trained_at is None else self._trained_at
        is_just_trained = state.now < trained_at + SIGNAL_SPREAD_SECONDS
        if cause == "signal" and is_just_trained and not self._dismissed:
            # The signal may have reached the workers first, and they may have exited with 0 on it.
            self.succeeded, self._trained_at = False, None
        elif self.phase is Phase.EVALUATING and (cause == "signal" or state.is_deadline):
            self._give_up_evaluator("when the job had to stop")
        if cause == "kill":
            self._kill()
        elif self.phase is Phase.STOPPING and state.grace > self._grace:
            self._ask_to_stop(self._awaited)
        self.stop()

    def stop(self) -> None:
        """Ask the drivers and the evaluator to stop. Their servers are killed after them."""
        self._stop()
        self._advance()

    def fail(self, suspect: Suspect) -> None:
        """Stop for the failure of a node. After the training, only the evaluator's node counts."""
        if not self.is_trained or suspect.failure.node == self._state.nodes.names[0]:
            self._add_suspect(suspect)
            self._stop()
        self._forget_lost_nodes()

    def node_left(self, suspect: Suspect, *, is_replaced: bool) -> None:
        """Go on without a node that the run has evicted, or else stop for a new start."""
        on_node = [task for task in self.tasks.values() if task.node == suspect.failure.node]
        unfinished = {*self.alive, *self._unstarted, *self._drivers, *self._lone.waiting}
        needed = [task for task in on_node if task.name in unfinished]
        # Its tasks may have died a moment before the node did, or have been stopped since.
        is_involved = needed or (on_node and self.phase >= Phase.SETTLING)
        # Once the chief has succeeded, a new start with the spare would gain nothing.
        wants_new_start = is_replaced and not self._idle
        if is_involved and not self.is_trained:
            if wants_new_start or not self._can_go_on_without(needed):
                self.lost_node = self.lost_node or suspect.failure
                self.fail(suspect)
            else:
                self._dismiss([task.name for task in needed])
                if self._framework.waits_for_cut_off_nodes:
                    self._left_node = self._left_node or (suspect, self._state.now + _DYING_SECONDS)
        self._forget_lost_nodes()

    def conclude(self) -> events.Failure | None:
        """Record any correction, and return why the gang has failed, if it has. Call it once, at the end."""
        self._watch.close(has_succeeded=self.succeeded)
        failure = None if self.succeeded else self._failures.conclude(self._record)
        return failure and self._checkpoints.explain(failure, is_at_once=self._has_failed_at_once)

    def plan_next_checkpoint(self, failure: events.Failure | None) -> bool:
        """Prepare the next start's choice, once. Returns True if it goes back to an older one."""
        failed = any_failed(self._exit_codes.values())
        return self._checkpoints.take_end(
            failure, writer_failed=failed, is_at_once=self._has_failed_at_once
        )

    @property
    def _has_failed_at_once(self) -> bool:
        # A service that fails before the trainers start says nothing about their checkpoint.
        is_early = self._trainers_began <= self._failed_at < self._trainers_began + LOADING_SECONDS
        return is_early and not (self._failures.steps or self.has_saved)

    def _enter(self, phase: Phase, seconds: float = math.inf, awaited: Iterable[str] = ()) -> None:
        self.phase, self._deadline, self._awaited = phase, self._state.now + seconds, set(awaited)

    def _advance(self) -> None:
        """Start the lone restarts that are due, and leave each phase that waits for nothing more."""
        if self.phase < Phase.SETTLING:
            for task, suspect in self._lone.due():
                self._restart_alone(task, suspect.failure)
        while self.phase is Phase.STARTING and not self._awaited:
            self._start_next_stage()
        if self.phase is Phase.RUNNING and self._has_drivers and not self._drivers:
            self._trained_at = self._state.now
            self._enter(Phase.EVALUATING, self._settings.grace)
        if self.phase is Phase.EVALUATING and not any(
            name in self.alive or name in self._lone.waiting for name in self._evaluators
        ):
            self._conclude_evaluation()
            self._kill()
        if self.phase is Phase.SETTLING and not self.alive:
            self._stop()
        if self.phase is Phase.FREEZING and not self._awaited:
            self._dump()
        if self.phase is Phase.STOPPING and not self._awaited:
            self._kill()
        if self.phase is Phase.KILLING and not self._awaited:
            self._search_for_saves()
        if self.phase is Phase.SEARCHING and not self._awaited:
            self._enter(Phase.OVER)

    def _time_out(self) -> None:
        match self.phase:
            case Phase.PREPARING:
                failure = blame.search_failure(self._settings, self.tasks[self._chief])
                self._add_suspect(Suspect(self._state.now, failure))
            case Phase.STARTING:
                late = [task for name, task in self.tasks.items() if name in self._awaited]
                failure = blame.unready_failure(self._settings, late)
                self._add_suspect(Suspect(self._state.now, failure))
            case Phase.EVALUATING:
                self._give_up_evaluator(f"{self._settings.grace:g} s after the training (--grace)")
            case Phase.SETTLING if self._failures.detect_missing_rank():
                self._freeze()
            case Phase.SETTLING:
                self._stop()
            case _:
                self._awaited.clear()

    def _watch_training(self) -> None:
        state, idle = self._state, self._idle
        if self._left_node and state.clock.has_passed(self._left_node[1]):
            suspect, self._left_node = self._left_node[0], None
            if suspect.failure.node in state.maybe_writing:
                self.lost_node = suspect.failure
                self.fail(suspect)
                return
        self._drivers -= {
            n for n, until in self._dismissed.items() if state.clock.has_passed(until)
        }
        # For the first minute after the chief has succeeded, silence is not a hang.
        may_hang = not self._lone.waiting and not (
            idle and (idle.is_new or self._drivers <= self._dismissed.keys())
        )
        if not idle:
            self._watch.tick()
        if may_hang and self._failures.detect_hang(self.nodes, self._watch):
            self._watch.take_hang()
            self._freeze()
        elif idle:
            names = idle.find_idle((self._drivers & self.alive).difference(self._dismissed))
            self._watch.take_stop(names)
            self._dismiss(names)
        elif state.now > self._chief_alone_at:
            self._chief_alone_at = math.inf
            note = f"only {self._chief} is still running: the other workers have finished"
            self._record(events.Note(note))

    def _take_measurement(
        self, message: messages.Sample | messages.DiskSpace | events.GpuReport
    ) -> None:
        watch = self._watch
        if isinstance(message, messages.DiskSpace):
            watch.take_disk(message)
        elif isinstance(message, events.GpuReport):
            if self.phase is Phase.RUNNING:
                watch.take_gpus(message)
        elif message.task in self.alive:
            if not message.is_guess:
                self._failures.steps[message.task] = message.step or 0
            watch.take_sample(message)
            if needs_checkpoint(self._settings):
                self._checkpoints.take_loss(watch.bad_since)
            if watch.ruin and self._settings.unattended and self.phase <= Phase.RUNNING:
                self._failures.suspects.append(Suspect(self._state.now, watch.ruin))
                self._kill()  # If it were asked to stop, it would save.

    def _take_heartbeat(self, heartbeat: messages.Heartbeat) -> None:
        settings = self._settings
        self._failures.saw_activity(heartbeat.active)
        self._watch.take_work((*heartbeat.working, *heartbeat.paused))
        if self._idle:
            self._idle.saw_work(heartbeat.busy)
        for name, unattended in heartbeat.paused.items():
            if name not in self.alive or self.phase > Phase.EVALUATING:
                continue
            if unattended <= settings.breakpoint_timeout:
                # Somebody at a prompt holds up all other tasks, so no timeout may run meanwhile.
                self._failures.saw_activity([self._chief])
                limits = dict.fromkeys((Phase.PREPARING, Phase.STARTING), settings.ready_timeout)
                limits[Phase.EVALUATING] = settings.grace
                limit = limits.get(self.phase, math.inf) + 2 * settings.heartbeat_interval
                self._deadline = self._state.now + limit
            elif self.is_trained:
                self._give_up_evaluator("while it waited in breakpoint()")
            else:
                failure = blame.breakpoint_failure(settings, self.tasks[name])
                self._add_suspect(Suspect(self._state.now, failure))

    def _take_exit(self, task: Task, exited: messages.TaskExited) -> None:
        name, code = task.name, exited.exit_code
        role = self._framework.role_of(task)
        is_unready = self.phase <= Phase.STARTING and name in self._awaited
        self._forget(name)
        self._record(exited.event())
        if name in self._exit_codes:
            self._exit_codes[name] = code
        if name in self._dismissed or (self.is_trained and name not in self._evaluators):
            return
        if exited.asked:
            self._failures.add_stopped(exited)
            if name not in self._evaluators:  # Either the gang is stopping, or Slurm signalled it.
                self._stop()
        elif code:
            suspect = self._failures.suspect_for(exited)
            may_go_on = self.phase < Phase.SETTLING and not exited.gpu_faults
            if may_go_on and self._lone.plan(task, suspect):
                self._drivers |= {name} if role.drives else set()
                self._awaited |= {name} if is_unready else set()
            elif name in self._evaluators:
                self._do_without_evaluator(suspect)
            else:
                self._add_suspect(suspect)
        elif is_unready or role.exit is Exit.MUST_STAY_UP:
            what = blame.early_exit(self._settings, role, is_ready=not is_unready)
            self._add_suspect(self._failures.suspect_for(exited, what))
        elif name not in self._evaluators:
            self._failures.finished.append(task)
            if self._drivers and self.phase <= Phase.SETTLING:
                self._finished_before_the_others(task)

    def _finished_before_the_others(self, task: Task) -> None:
        framework = self._framework
        if not framework.role_of(task).drives:
            note = f"{task.name} on {task.node} exited with code 0, while others may still need it"
            self._record(events.Note(note))
        elif task.name == self._chief and (framework.has_ps or self._settings.synchronous):
            others = [other for name, other in self.tasks.items() if name in self._drivers]
            self._idle = IdleWorkers(self._state, others)
        elif self._drivers == {self._chief}:
            # Wait a moment, since the chief may only be writing its last checkpoint.
            self._chief_alone_at = self._state.now + SETTLE_SECONDS

    def _add_suspect(self, suspect: Suspect) -> None:
        if not (self.succeeded or self._state.is_interrupted):
            self._failures.suspects.append(suspect)
            self._failed_at = min(self._failed_at, self._state.now)
        if suspect.evidence is not Evidence.FOLLOWER or not self._failures.suspects:
            self._stop()
        elif self.phase < Phase.SETTLING:
            self._enter(Phase.SETTLING, SETTLE_SECONDS)

    def _restart_alone(self, task: Task, failure: events.Failure) -> None:
        self.tasks[task.name] = task
        self.alive.add(task.name)
        self._failures.saw_activity([task.name])
        self._watch.take_work([task.name])
        if self._idle:
            self._idle.saw_work([task.name])
        self._record(events.RestartingAlone(task, failure))
        if needs_checkpoint(self._settings):  # The attempt's checkpoint may be hours old.
            self._locating_alone.add(task.name)
            self._locate(task)
        else:
            self._start([task], "")

    def _locate(self, task: Task) -> None:
        self._state.send(task.node, messages.Locate(task, self.attempt, self._checkpoints.skips))

    def _search_for_saves(self) -> None:
        """Look for a new checkpoint. It earns a restart, and shows that one in doubt was loaded."""
        self._enter(Phase.SEARCHING, SEARCH_SECONDS)
        chief = self.tasks[self._chief]
        may_be_blamed = self._has_failed_at_once and self._checkpoints.is_in_doubt
        is_asked = self._settings.restarts_by_cause and not (
            self.succeeded or self._state.is_interrupted
        )
        if (may_be_blamed or is_asked) and chief.node in self._state.nodes.heard:
            self._awaited.add(chief.name)
            self._locate(chief)

    def _take_checkpoint(self, located: messages.Located) -> None:
        if self.phase is Phase.SEARCHING:
            self.has_saved = self._checkpoints.has_saved(located.checkpoints)
            self._awaited.discard(located.task)
        elif located.task in self._locating_alone:
            self._locating_alone.remove(located.task)
            self._start([self.tasks[located.task]], self._checkpoints.newest(located.checkpoints))
        elif self.phase is Phase.PREPARING:
            self._resume(located.checkpoints)

    def _resume(self, found: Checkpoints) -> None:
        try:
            self._begin(self._checkpoints.choose(found))
        except Refused as refusal:
            self._add_suspect(Suspect(self._state.now, events.Failure("setup", str(refusal))))

    def _begin(self, checkpoint: str) -> None:
        if self.phase is Phase.PREPARING:
            self._checkpoint = checkpoint
            self._enter(Phase.STARTING)

    def _start_next_stage(self) -> None:
        """Start the earliest stage that is left, and wait for it if it serves a later one."""
        stage = min(self._unstarted.values(), default=None)
        names = [name for name, its_stage in self._unstarted.items() if its_stage is stage]
        for name in names:
            del self._unstarted[name]
        self.alive.update(names)
        self._start([self.tasks[name] for name in names], self._checkpoint)
        self._failures.saw_activity(names)
        if stage is Stage.FIRST:
            for name in names:
                self._record(events.Note(blame.waiting_words(self._settings, self.tasks[name])))
        else:
            self._trainers_began = min(self._trainers_began, self._state.now)
            self._watch.begin(self._checkpoint)
        if self._unstarted or stage is Stage.FIRST:
            self._enter(Phase.STARTING, self._settings.ready_timeout, set(names) - self._evaluators)
        else:
            self._enter(Phase.RUNNING)

    def _start(self, tasks: Iterable[Task], checkpoint: str) -> None:
        def order(names: tuple[str, ...]) -> messages.Start:
            on_node = tuple(self.tasks[name] for name in names)
            workers = self._workers[on_node[0].node]
            return messages.Start(self.attempt, on_node, workers, checkpoint, self._cluster)

        names = [task.name for task in tasks]
        self._exit_codes |= dict.fromkeys(self._drivers.intersection(names))
        self._order(names, order)

    def _cancel_starts(self) -> None:
        """Give up the tasks that wait for their checkpoint, their stage or a lone restart."""
        for name in [*self._unstarted, *self._locating_alone]:
            self._forget(name)
        self._unstarted = {}
        waiting = self._lone.call_off()
        if self._failures.suspects:
            self._failures.suspects += [s for s in waiting if s.evidence is Evidence.FOLLOWER]

    def _can_go_on_without(self, tasks: list[Task]) -> bool:
        framework = self._framework
        # Without a ps, a worker's share of the work would never be done.
        return (
            self.phase is Phase.RUNNING
            and framework.has_ps
            and is_asynchronous(self._settings)
            and all(framework.role_of(t).is_ranked and t.name != self._chief for t in tasks)
        )

    def _dismiss(self, names: Sequence[str]) -> None:
        """Stop some tasks, and let the others go on."""
        self._dismissed |= dict.fromkeys(names, self._state.now + self._state.grace + KILL_SECONDS)
        for name in names:
            if self._lone.waiting.pop(name, None) or name in self._locating_alone:
                self._forget(name)
        self._order(self.alive.intersection(names), messages.Stop)

    def _give_up_evaluator(self, when: str) -> None:
        warning = f"warning: the evaluator had not finished {when}, and was stopped"
        self._record(events.Note(warning, is_warning=True))
        self._conclude_evaluation()
        self._stop()

    def _do_without_evaluator(self, suspect: Suspect) -> None:
        self._evaluator_failures.append(suspect)
        if self.phase < Phase.EVALUATING:
            warning = "the training goes on without its evaluator, and the run will then fail"
            self._record(events.Note(f"{warning}: {error_line(suspect.failure)}", is_warning=True))

    def _conclude_evaluation(self) -> None:
        self.succeeded = not self._evaluator_failures
        self._failures.suspects += self._evaluator_failures

    def _stop(self) -> None:
        if self.phase < Phase.FREEZING:
            self._cancel_starts()
            self._ask_to_stop(self.alive & (self._drivers | self._evaluators))

    def _ask_to_stop(self, asked: Iterable[str]) -> None:
        """Ask tasks to stop, or give those that are stopping a grace that has become longer."""
        state, self._grace = self._state, self._state.grace
        self._enter(Phase.STOPPING, state.grace + KILL_SECONDS, asked)
        self._order(
            self._awaited, lambda names: messages.Stop(names, state.grace, state.is_deadline)
        )

    def _freeze(self) -> None:
        """Pause all tasks before their stacks are saved, or the death of one would wake the others."""
        self._cancel_starts()
        self._enter(Phase.FREEZING, FREEZE_SECONDS, self.alive)
        self._order(self.alive, lambda names: messages.Freeze(names, self.attempt))

    def _dump(self) -> None:
        self._enter(Phase.STOPPING, self._state.grace + KILL_SECONDS, self.alive)
        self._order(self.alive, messages.Dump)

    def _kill(self) -> None:
        if self.phase < Phase.KILLING:
            self._cancel_starts()
            self._enter(Phase.KILLING, KILL_SECONDS, self.alive)
            self._order(self.alive, messages.Kill)

    def _order(
        self, names: Iterable[str], order_for: Callable[[tuple[str, ...]], messages.Order]
    ) -> None:
        """Send each node one order, about those of the named tasks that are there."""
        by_node: dict[str, list[str]] = {}
        for name in sorted(names, key=lambda name: (self.tasks[name].role, self.tasks[name].index)):
            by_node.setdefault(self.tasks[name].node, []).append(name)
        for node, on_node in by_node.items():
            self._state.send(node, order_for(tuple(on_node)))

    def _forget(self, name: str) -> None:
        for names in (self.alive, self._drivers, self._awaited, self._locating_alone):
            names.discard(name)

    def _forget_lost_nodes(self) -> None:
        for name, task in self.tasks.items():
            if task.node not in self._state.nodes.heard:
                if name in self._dismissed and name in self.alive:
                    self._record(events.TaskEnded(name, "stopped", None))
                self._forget(name)
        self._advance()
