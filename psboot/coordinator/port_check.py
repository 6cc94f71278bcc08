"""Noticing a run that is tf_ps only by default, and in which no task was a server."""

from psboot.coordinator.shared.state import QUICK_SECONDS, SharedState
from psboot.protocol import events, messages


class PortCheck:
    """Collects from the tasks' exits whether any of them has served its port."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._answers: set[bool] = set()
        self._first_start: float | None = None

    def take(self, message: messages.Message) -> None:
        if isinstance(message, events.TaskStarted) and self._first_start is None:
            self._first_start = self._state.now
        elif isinstance(message, messages.TaskExited) and message.has_served is not None:
            self._answers.add(message.has_served)

    def conclude(self, outcome: events.Outcome) -> None:
        """Warn if none has. A run that ended early may not have got as far as its servers."""
        state = self._state
        if self._answers != {False} or self._first_start is None:
            return
        if outcome.state == "succeeded" or state.now - self._first_start > QUICK_SECONDS:
            likely = state.settings.likely_framework
            fix = f"add --framework {likely or 'plain'}"
            if likely == "tf_ps":
                fix = "for a trainer that starts no server, add --cluster_flags master"
            warning = (
                "warning: with no --framework this ran as tf_ps, but no task ever served its port, "
                f"so each copy probably worked alone; {fix}"
            )
            state.record(events.Note(warning, is_warning=True))
