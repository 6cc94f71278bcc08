"""The I/O around the supervisor: the agents' streams, the event log, the scheduler and the display."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Protocol

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.registry import backend_of
from psboot.base.errors import SchedulerError
from psboot.base.text import exit_words
from psboot.base.waiting import wait_until
from psboot.launcher.control.user_commands import AlertCommands
from psboot.launcher.supervising.streams import Line, Signals, Streams
from psboot.launcher.supervising.supervisor import TICK_SECONDS, Command, Supervisor
from psboot.lifecycle.conclusion import Ending, needs_scheduler
from psboot.lifecycle.scheduler import NO_ANSWER, JobState
from psboot.protocol import events
from psboot.protocol.messages import Credit
from psboot.runs import bad_nodes
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.list_row import store_row
from psboot.runs.snapshots.update import leave_copy
from psboot.runs.view import RunView
from psboot.spec.settings import Settings

# How long the last events are tried on a log that cannot be written.
_LOG_SECONDS = 5


class Viewer(Protocol):
    """Shows a run to the user. None of its methods may block."""

    def observe(self, view: RunView, record: events.Record) -> None: ...

    def refresh(self, view: RunView) -> None: ...

    def say(self, text: str) -> None: ...


class Supervision:
    """Runs a supervisor over one launch. Call `step` while `running`, and then `conclusion`."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        agents: AgentProcesses,
        signals: Signals,
        viewer: Viewer,
    ) -> None:
        self.settings, self.folder, self.agents, self.viewer = settings, folder, agents, viewer
        self._log = EventLog(folder, settings.submission)
        self.view = RunView(self._log.read())
        self.supervisor = Supervisor(settings, self.view, time.monotonic(), self._log.record)
        self.supervisor.job_id = agents.job_id
        agents.belong_to(self)
        inside = agents.job_id if settings.detach else ""
        self._scheduler = backend_of(settings).scheduler(self, None, inside)
        self.supervisor.first_node = agents.node_of(0) or ""
        self._streams = Streams(agents.processes)
        self._streams.wake_on(signals.descriptor)
        # The name of the launch, where a later one may take its place.
        self.launch = ""
        self.before_end: Callable[[], object] = lambda: None
        self._alert_commands = AlertCommands(self)
        self._credited = 0
        self._next_write = 0.0
        self._give_credit()

    @property
    def running(self) -> bool:
        return self._streams.open and not self.supervisor.has_abandoned

    @property
    def is_replaced(self) -> bool:
        """Tell whether the run has gone on without this node, which must then leave its log alone."""
        return bool(self.launch) and self.folder.is_replaced(self.launch)

    def record(self, event: events.Event) -> None:
        self.supervisor.record(event)
        self._carry_out()

    def log(self, event: events.Event, turn: int | None = None) -> None:
        """Record a decision about the run's life, unless another process has logged one first."""
        if isinstance(event, events.Ended | events.Requeued) and self.settings.snapshot_root:
            may_go_on = isinstance(event, events.Requeued)
            for warning in (
                () if self.is_replaced else leave_copy(self.settings, may_go_on=may_go_on)
            ):
                self.record(events.Note(warning, is_warning=True))
        if isinstance(event, events.Ended):
            self.before_end()
        if turn is None:
            self.record(event)
            return
        record = self._log.record(event, turn)
        self._write(record.line())
        self.catch_up()
        # This counts only if the record could not be written, or read back.
        if self.supervisor.take_logged_record(record):
            self.viewer.observe(self.view, record)

    def job_state(self) -> JobState:
        with contextlib.suppress(SchedulerError):
            if self.agents.job_id:
                return self._scheduler.describe(self.agents.job_id)
        return NO_ANSWER

    def step(self) -> None:
        """Wait a moment for input, and act on it and on the deadlines."""
        self._carry_out()
        lines = list(self._streams.read(TICK_SECONDS))
        self.supervisor.set_time(time.monotonic())
        for line in lines:
            self._read(line)
            self._carry_out()
        if self._streams.live_bytes - self._credited > self._streams.live_room // 4:
            self._give_credit()
        if self._log.unwritten and time.monotonic() > self._next_write:
            self._write()
        if (
            not lines
            and (self.view.interrupted or self.supervisor.has_verdict)
            and self.is_replaced
        ):
            self.supervisor.abandon()
        for note in self._alert_commands.advance():
            self.record(events.Note(note))
        self.supervisor.tick(is_input_drained=not lines)
        self._carry_out()

    def conclusion(self) -> Ending:
        """Wait for the agents' processes, and return how the launch has ended."""
        for process in self.agents.processes:
            process.wait()
        self.catch_up()
        must_ask = needs_scheduler(self.view) and not self.is_replaced
        ending = self.supervisor.conclude(self.job_state() if must_ask else NO_ANSWER)
        self._carry_out()
        return ending

    def catch_up(self) -> None:
        """Read from the log what did not come over the live stream."""
        with contextlib.suppress(OSError):
            for record in self._log.read():
                if self.supervisor.take_logged_record(record):
                    self.viewer.observe(self.view, record)

    def finish_log(self) -> None:
        """Wait for --on_alert, and write what could not be written so far, or else tell the user."""
        for note in self._alert_commands.finish():
            self.viewer.say(note)
        run_dir = self.settings.run_dir
        wait_until(lambda: not (self._write() and os.path.isdir(run_dir)), _LOG_SECONDS, every=0.2)
        if error := self._write():
            self.viewer.say(f"the end of this run could not be recorded: {error.strerror}")
            return
        with contextlib.suppress(OSError):
            log_size = os.stat(self.folder.events).st_size
            store_row(self.folder, self.settings, self.view, log_size)

    def _read(self, line: Line) -> None:
        if line.text is None:
            if node := self.agents.node_of(line.source):
                how = "it " + exit_words(self.agents.processes[line.source].wait())
                self.supervisor.take_agent_exit(node, how)
        elif not line.is_stderr and (record := events.Record.parse(line.text)):
            self._read_record(record)
        elif not line.is_stderr and line.text.startswith(b'{"time":'):
            return  # The coordinator exited in the middle of a line, which the log has whole.
        elif text := line.text.decode(errors="replace").strip():
            self.supervisor.take_text(text, self.agents.notice_of)
            self._learn_job()

    def _read_record(self, record: events.Record) -> None:
        if isinstance(record.event, events.Unlogged):
            self._write(record.event.lines.encode())
            return
        if self.supervisor.take_live_record(record):
            self.viewer.observe(self.view, record)
        if isinstance(record.event, events.BadNode) and not self.settings.on_one_host:
            cluster = self.view.submitted.site if self.view.submitted else ""
            bad_nodes.remember(cluster, record.event.node, record.event.error)
        if isinstance(record.event, events.Outcome):
            self._give_credit()  # This shows the coordinator that we are not stopped.

    def _learn_job(self) -> None:
        job_id, self.agents.step = self.supervisor.job_id, self.supervisor.step
        if job_id and not self.agents.job_id:
            self.agents.job_id = job_id
            if not self.view.job:
                self.record(events.Queued(job_id))

    def _carry_out(self) -> None:
        agents, actions = self.agents, self.supervisor.actions
        while actions:
            match action := actions.pop(0):
                case events.Record():
                    self._write(action.line())
                    self.viewer.observe(self.view, action)
                case Command.QUERY_JOB:
                    self.supervisor.take_job_state(self.job_state())
                case Command.SIGNAL_AGENTS:
                    agents.ask_to_leave()
                case Command.KILL_AGENTS:
                    agents.end()
                case Command.ABANDON_AGENTS:
                    agents.abandon()
                case _:
                    agents.tell(action)

    def _write(self, lines: bytes = b"") -> OSError | None:
        self._next_write = time.monotonic() + 1
        try:
            if not self.is_replaced:
                self._log.append(lines)
        except OSError as error:
            return error
        return None

    def _give_credit(self) -> None:
        self._credited = self._streams.live_bytes
        self.agents.tell(Credit(self._credited + self._streams.live_room))
