"""One start of all tasks: the chief gate, the done rule, and who is to blame if it fails."""

import math

from msgspec.structs import replace

from psboot.base.text import counted
from psboot.coordinator.gangs.idle_workers import IDLE_SECONDS, IdleWorkers
from psboot.coordinator.gangs.lone_restarts import LoneRestarts
from psboot.coordinator.gangs.shutdown import Shutdown
from psboot.coordinator.shared import blame
from psboot.coordinator.shared.blame import SETTLE_SECONDS, Evidence, Suspect
from psboot.coordinator.shared.state import SharedState
from psboot.plan.checkpoints import needs_checkpoint
from psboot.plan.frameworks import framework_of, is_asynchronous
from psboot.plan.layout import cluster_of
from psboot.plan.tasks import Task
from psboot.protocol import events, messages
from psboot.protocol.messages import PackedCluster


class Attempt:
    """Runs from `start` until its shutdown is complete. Call `advance` after every change."""

    def __init__(
        self, state: SharedState, number: int, lone: LoneRestarts, checkpoint: str
    ) -> None:
        self._state, self._settings = state, state.settings
        self._framework = framework = framework_of(state.settings)
        self._lone, self._checkpoint = lone, checkpoint
        self.number, self.began = number, state.now
        self.succeeded = False
        # The failure of a node that the run goes on without, if that ended this attempt.
        self.lost_node: events.Failure | None = None
        self.shutdown = Shutdown(state, number)
        self.tasks = {t.name: replace(t, restarts=lone.counts[t.name]) for t in state.nodes.tasks()}
        roles = {name: framework.role_of(task) for name, task in self.tasks.items()}
        self._held = framework.chief if state.settings.synchronous else ""
        self._onlookers = {name for name, role in roles.items() if role.is_observer}
        self._alive = self.tasks.keys() - {self._held}
        self._unready = self._alive - self._onlookers if self._held else set()
        # The drivers that have not exited; a held chief is one, and so is one about to restart.
        self._drivers = {name for name, role in roles.items() if role.drives}
        self._last_active = {name: state.now for name, role in roles.items() if not role.is_passive}
        self._steps: dict[str, int] = {}
        self._suspects: list[Suspect] = []
        # Tasks that were told to stop, but may have been failing already.
        self._dying: list[Suspect] = []
        self._leavers: list[Task] = []
        self._lingerers: IdleWorkers | None = None
        self._alone_at = self._hung_at = math.inf
        self._dumps: list[messages.TaskExited] | None = None
        self._deadlines = {"ready": state.now + state.settings.ready_timeout} if self._held else {}

    @property
    def is_trained(self) -> bool:
        """Tell whether the drivers have succeeded, and only the evaluator is waited for."""
        return "onlookers" in self._deadlines

    def start(self) -> None:
        state, tasks = self._state, tuple(self.tasks.values())
        state.record(events.AttemptStarted(self.number, tasks, self._held))
        state.broadcast(PackedCluster.of(cluster_of(tasks)))
        by_node: dict[str, list[Task]] = {}
        for task in tasks:
            by_node.setdefault(task.node, []).append(task)
        for node, own in by_node.items():
            state.send(node, messages.Start(self.number, tuple(own), self._held, self._checkpoint))

    def receive(self, node: str, message: messages.Message) -> None:
        if getattr(message, "attempt", self.number) != self.number:
            return
        match message:
            case messages.Heartbeat():
                self._heard(message)
            case events.TaskStarted():
                self._state.record(message)
            case events.TaskReady() if message.task in self._alive:
                self._state.record(message)
                self._unready.discard(message.task)
            case events.Progress():
                self._steps[message.task] = message.step
            case messages.TaskExited() if message.task in self._alive:
                self._exited(self.tasks[message.task], message)
            case messages.Located() if message.task in self._alive:
                self._start_alone(self.tasks[message.task], message.checkpoint)
            case messages.Frozen():
                self.shutdown.frozen(node)
            case messages.Cleared():
                self.shutdown.cleared(node, message)

    def tick(self) -> None:
        """Mind the deadlines, up to the start of the shutdown."""
        now = self._state.now
        due = {
            name
            for name, deadline in self._deadlines.items()
            if self._state.clock.has_passed(deadline)
        }
        if "settle" in due:
            self.stop()
        elif "ready" in due:
            late = [task for name, task in self.tasks.items() if name in self._unready]
            self._suspect(Suspect(now, blame.unready_failure(self._settings, late)))
        elif "onlookers" in due and not self._suspects:
            grace = self._settings.grace
            said = (
                f"warning: the evaluator had not finished {grace:g} s after the training (--grace)"
            )
            self._state.record(events.Note(f"{said}, and was stopped", is_warning=True))
            self._succeed()
        elif self._is_hung():
            self._dumps, self._hung_at = [], now
            self.shutdown.begin_with_stacks()
        elif self._lingerers and not self._suspects:
            self._lingerers.stop_idle(self._drivers & self._alive)
        elif now > self._alone_at and not self._suspects:
            self._alone_at = math.inf
            note = f"only {self._framework.chief} is still running: the other workers have finished"
            self._state.record(events.Note(note))

    def advance(self) -> None:
        if self.shutdown.begun:
            if not (self._drivers if self._dumps is None else self._alive):
                self.shutdown.clear()
        elif not self._suspects:
            for task, suspect in self._lone.due():
                self._restart_alone(task, suspect.failure)
            if self._held and not self._unready:
                self._state.send(self.tasks[self._held].node, messages.Release())
                self._alive.add(self._held)
                self._last_active[self._held] = self._state.now
                self._held = ""
                del self._deadlines["ready"]

    def interrupt(self, cause: str) -> None:
        if cause == "signal" and not (self._lingerers and self._lingerers.dismissed):
            # Slurm's TERM can reach the workers first, and they may exit 0 on it.
            self.succeeded = False
        if cause == "kill":
            self.shutdown.clear()
        self.stop()

    def stop(self) -> None:
        self._drivers &= self._alive
        if self._suspects:
            self._suspects += [s for s in self._lone.call_off() if s.evidence is Evidence.FOLLOWER]
        self.shutdown.begin()

    def fail(self, suspect: Suspect) -> None:
        if not self.is_trained or suspect.failure.node == self._state.nodes.names[0]:
            self._suspect(suspect)
            self.stop()
        self._forget_lost_nodes()

    def node_left(self, suspect: Suspect, *, is_replaced: bool, failed: str = "") -> None:
        """`failed` is the task whose exit has shown the node to be unhealthy."""
        node, state = suspect.failure.node, self._state
        unfinished = {*self._alive, *self._drivers, *self._lone.waiting, failed}
        own = [task for task in self.tasks.values() if task.node == node]
        needed = [task for task in own if task.name in unfinished]
        # Its tasks may have died a moment before the node, or have been stopped since.
        is_involved = needed or (own and (self._suspects or self.shutdown.begun))
        # Once the chief has succeeded, a new start would gain nothing.
        wants_new_start = is_replaced and not self._lingerers
        if self.is_trained or not is_involved:
            self._forget_lost_nodes()
        elif wants_new_start or not self._can_carry_on_without(needed):
            self.lost_node = self.lost_node or suspect.failure
            self.fail(suspect)
        else:
            for name in (task.name for task in needed if task.name != failed):
                self._lone.waiting.pop(name, None)
                self._alive.discard(name)
                self._drivers.discard(name)
                state.send(node or "", messages.Stop(name))
                state.record(events.TaskEnded(name, "stopped", None))
            self._succeed_if_done()

    def root_cause(self) -> events.Failure | None:
        """Name the failure of an attempt that is over, if it had one. Call it once."""
        if self._dumps is not None:
            self._suspects.append(Suspect(self._hung_at, self._hang_failure(self._dumps)))
        if not self._suspects:
            return None
        # A lost node needs no slow culprit to explain it.
        dying = self._dying if all(s.failure.kind == "task" for s in self._suspects) else []
        failure = blame.root_cause([*self._suspects, *dying])
        name = f"{failure.role}-{failure.task}"
        if any((s.failure.role, s.failure.task) == (failure.role, failure.task) for s in dying):
            self._state.record(events.TaskEnded(name, "failed", failure.exit_code))
        return blame.with_early_exits(self._settings, failure, self._leavers, len(self.tasks))

    def _heard(self, heartbeat: messages.Heartbeat) -> None:
        now = self._state.now
        # Somebody at a prompt holds up all the others, and that is no hang.
        for name in [self._framework.chief] if heartbeat.is_paused else heartbeat.active:
            if name in self._last_active:
                self._last_active[name] = now
        for name, seconds in (
            ("ready", self._settings.ready_timeout),
            ("onlookers", self._settings.grace),
        ):
            if heartbeat.is_paused and name in self._deadlines:
                self._deadlines[name] = now + seconds + 2 * self._settings.heartbeat_interval
        if self._lingerers:
            self._lingerers.heard(heartbeat)

    def _can_carry_on_without(self, tasks: list[Task]) -> bool:
        framework = self._framework
        if self._held or self._suspects or self.shutdown.begun:
            return False
        # Without a ps, a worker's share of the work would never be done.
        return (
            framework.has_ps
            and is_asynchronous(self._settings)
            and all(framework.role_of(t).is_ranked and t.name != framework.chief for t in tasks)
        )

    def _forget_lost_nodes(self) -> None:
        heard = self._state.nodes.heard
        gone = {name for name, task in self.tasks.items() if task.node not in heard}
        self._alive -= gone
        self._drivers -= gone
        self.shutdown.forget_lost_nodes()

    def _exited(self, task: Task, exited: messages.TaskExited) -> None:
        state = self._state
        self._alive.discard(task.name)
        self._drivers.discard(task.name)
        time, code = state.coordinator_time(task.node, exited.time), exited.exit_code
        ending = "stopped" if exited.asked else "failed" if code else "succeeded"
        state.record(events.TaskEnded(task.name, ending, code, vitals=exited.vitals))  # type: ignore[arg-type]
        if self.is_trained and task.name not in self._onlookers:
            return
        if exited.asked:
            if self._dumps is not None:
                self._dumps.append(exited)
            elif self._lingerers and task.name in self._lingerers.dismissed:
                self._succeed_if_done()
            elif dying := blame.dying_suspect(self._settings, task, exited, time):
                self._dying.append(dying)
        elif code:
            self._failed(task, exited, blame.task_suspect(self._settings, task, exited, time))
        elif task.name in self._unready:
            what = f"exited before it was ready (--ready={self._settings.ready})"
            self._suspect(Suspect(time, blame.task_failure(self._settings, task, exited, what)))
        elif task.name in self._onlookers:
            self._succeed_if_done()
        else:
            self._leavers.append(task)
            self._succeed_if_done()
            if self._drivers and not self.shutdown.begun:
                self._left_before_the_others(task)

    def _failed(self, task: Task, exited: messages.TaskExited, suspect: Suspect) -> None:
        is_calm = not (self._suspects or self.shutdown.begun or exited.gpu_faults)
        if is_calm and self._lone.plan(task, suspect):
            if self._framework.role_of(task).drives:
                self._drivers.add(task.name)
            return
        if exited.gpu_faults and not self.succeeded:
            unfit = blame.gpu_fault_failure(task.node, exited.gpu_faults)
            has_spare = bool(self._state.nodes.spares)
            if self._state.try_evict(unfit):
                self.node_left(
                    Suspect(suspect.time, unfit), is_replaced=has_spare, failed=task.name
                )
                return
            suspect.failure.kind = "node"  # So that a requeue avoids it.
        self._suspect(suspect)

    def _restart_alone(self, task: Task, failure: events.Failure) -> None:
        self.tasks[task.name] = task
        self._alive.add(task.name)
        if self._held and task.name not in self._onlookers:
            self._unready.add(task.name)
        if task.name in self._last_active:
            self._last_active[task.name] = self._state.now
        if self._lingerers:
            self._lingerers.begin_anew(task.name)
        self._state.record(events.RestartingAlone(task, failure))
        if needs_checkpoint(self._settings):  # The attempt's own may be hours old by now.
            self._state.send(task.node, messages.Locate(task, self.number))
        else:
            self._start_alone(task, "")

    def _start_alone(self, task: Task, checkpoint: str) -> None:
        if self.shutdown.begun:
            self._alive.discard(task.name)
            self._drivers.discard(task.name)
        else:
            self._state.send(task.node, messages.Start(self.number, (task,), "", checkpoint))

    def _succeed_if_done(self) -> None:
        if self._drivers or self.shutdown.begun or self._suspects:
            return
        if self._onlookers & (self._alive | self._lone.waiting.keys()):
            self._deadlines.setdefault("onlookers", self._state.now + self._settings.grace)
        else:
            self._succeed()

    def _succeed(self) -> None:
        self.succeeded = True
        self.shutdown.clear()

    def _left_before_the_others(self, task: Task) -> None:
        state, framework = self._state, self._framework
        if not framework.role_of(task).drives:
            note = f"{task.name} on {task.node} exited with code 0, while others may still need it"
            state.record(events.Note(note))
        elif task.name == framework.chief and (framework.has_ps or self._settings.synchronous):
            left = [each for name, each in self.tasks.items() if name in self._drivers]
            self._lingerers = IdleWorkers(state, left)
        elif self._drivers == {framework.chief}:
            # A chief that only writes its last checkpoint is not worth a word.
            self._alone_at = state.now + SETTLE_SECONDS

    def _suspect(self, suspect: Suspect) -> None:
        if self.succeeded or self._state.is_interrupted:
            return
        self._suspects.append(suspect)
        if suspect.evidence is Evidence.FOLLOWER and self._alive:
            self._deadlines.setdefault("settle", self._state.now + SETTLE_SECONDS)
        else:
            self.stop()

    def _is_hung(self) -> bool:
        state = self._state
        if self._settings.hang_timeout is None or self._held or self._deadlines:
            return False
        if self._lingerers and self._is_winding_down(self._lingerers):
            return False
        # A silent node is a matter for --node_timeout.
        quiet = state.is_hung(max(self._last_active.values())) and not self._lone.waiting
        return quiet and not any(map(state.is_overdue, state.nodes.heard))

    def _is_winding_down(self, lingerers: IdleWorkers) -> bool:
        """Tell whether the idle rule, rather than --hang_timeout, has the say."""
        is_early = self._state.now <= lingerers.since + IDLE_SECONDS + SETTLE_SECONDS
        return is_early or self._drivers <= lingerers.dismissed

    def _hang_failure(self, dumps: list[messages.TaskExited]) -> events.Failure:
        if not dumps:
            tasks = counted(len(self.tasks), "task")
            return events.Failure("hang", f"hung: none of {tasks} could be asked for its stacks")
        dump = blame.straggler(dumps, self._steps, self._last_active)
        return blame.hang_failure(self._settings, self.tasks[dump.task], dump)
