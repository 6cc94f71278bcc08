"""The policy of each schedule."""

from collections.abc import Callable

from psboot.coordinator.cluster_policy import ClusterPolicy
from psboot.coordinator.shared.state import Policy, SharedState
from psboot.coordinator.sweeps.sweep_policy import SweepPolicy
from psboot.plan.frameworks import Schedule
from psboot.runs.view import RunView

POLICIES: dict[Schedule, Callable[[SharedState, RunView], Policy]] = {
    Schedule.TOGETHER: ClusterPolicy,
    Schedule.QUEUED: SweepPolicy,
}
