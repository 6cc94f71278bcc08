"""One task's progress: it goes from the log and the client to the meter and the coordinator."""

import time
from collections.abc import Callable

from psboot.agent.progress.log_reader import LogReader
from psboot.agent.progress.reporter import ProgressReporter
from psboot.agent.progress.training_counter import Reading, Trust
from psboot.agent.tasks.client_pipe import Report
from psboot.agent.tasks.meter import Meter
from psboot.plan.frameworks import framework_of
from psboot.plan.tasks import Context
from psboot.protocol.messages import Sample
from psboot.spec.settings import Settings

_SAMPLE_SECONDS = 0.2
_NODES_PER_SECOND = 50


def sample_interval(settings: Settings) -> float:
    """Return the seconds between the samples of a task other than the chief, which grow with the run."""
    return max(_SAMPLE_SECONDS, settings.all_nodes / _NODES_PER_SECOND)


class TaskProgress:
    """Follows one start of one task. Only a task that trains has its output read."""

    def __init__(
        self, settings: Settings, context: Context, meter: Meter, send: Callable[[Sample], object]
    ) -> None:
        framework, task = framework_of(settings), context.task
        self.trains = not (framework.role_of(task).is_passive or settings.is_executor)
        self.on_steps: Callable[[], object] = lambda: None
        self._meter, self._send = meter, send
        interval = _SAMPLE_SECONDS if task.name == framework.chief else sample_interval(settings)
        self._reporter = ProgressReporter(task.name, context.attempt, interval, self._pass_on)
        self.log_reader = LogReader(settings.progress, self._reporter.take)
        self._has_client = self._is_saving = False

    def take_told(self, steps: list[int], reports: list[Report]) -> None:
        """Take a batch of the client's calls: the steps of all, and the whole of some."""
        self._has_client = True
        self._meter.showed_life()
        self._count(steps)
        for step, total, metrics in reports if self.trains else ():
            self._reporter.take(Reading(Trust.TOLD, step, total, metrics))

    def take_is_working(self) -> bool:
        """Tell whether it has done work other than steps since the last call."""
        is_saving, self._is_saving = self._is_saving, False
        return self.log_reader.take_is_working() or is_saving

    def saw_saving(self) -> None:
        self._is_saving = True

    def close(self) -> None:
        self.log_reader.close()
        self._reporter.flush()

    def _pass_on(self, sample: Sample) -> None:
        if sample.step is not None and not (sample.is_guess or self._has_client):
            self._count([sample.step])
        self._send(sample)

    def _count(self, steps: list[int]) -> None:
        self._meter.step_rate.report(time.monotonic(), steps)
        self.on_steps()
