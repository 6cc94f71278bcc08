"""The services of a sweep or an Executor, which start once and serve all of its trials."""

from psboot.coordinator.gangs.checkpoint_choice import CheckpointChoice
from psboot.coordinator.gangs.gang import Gang, Phase
from psboot.coordinator.shared.state import SharedState
from psboot.plan.layout import cluster_of
from psboot.plan.roles import SERVICE
from psboot.plan.tasks import Checkpoints
from psboot.protocol import events
from psboot.protocol.packed_cluster import PackedCluster
from psboot.runs.hints import error_line


class SharedServices:
    """Keeps the services up as a gang of their own, and restarts that under --max_restarts."""

    def __init__(self, state: SharedState, attempt: int) -> None:
        self.tasks = [t for t in state.nodes.tasks(lasting=True) if t.role == SERVICE.name]
        self.gang: Gang | None = None
        self._state, self._attempt = state, attempt
        self._restarts = 0

    @property
    def are_up(self) -> bool:
        return not self.tasks or (self.gang is not None and self.gang.phase is Phase.RUNNING)

    def start(self) -> None:
        state, tasks = self._state, self.tasks
        if not tasks:
            return
        state.broadcast(PackedCluster.of(cluster_of(tasks)))
        state.record(events.SidecarsStarted(tuple(tasks)))
        checkpoints = CheckpointChoice(state, SERVICE.name, None, writer_failed=False)
        attempt = self._attempt + self._restarts
        self.gang = Gang(
            state, attempt, tasks, tasks[0].name, state.record, checkpoints=checkpoints
        )
        self.gang.start(Checkpoints())

    def recover(self) -> events.Failure | None:
        """Start services that have failed again, or else return the failure that ends the run."""
        if not (self.gang and self.gang.phase is Phase.OVER and (failure := self.gang.conclude())):
            return None
        if failure.kind == "node" or self._restarts >= self._state.settings.max_restarts:
            return failure
        self._restarts += 1
        warning = (
            f"{error_line(failure)}; restarting the services, and the trials that were running"
        )
        self._state.record(events.Note(warning, is_warning=True))
        self.start()
        return None
