"""Watches the agents from outside, for the launcher and for the batch script alike.

The coordinator runs the job. This steps in when the coordinator cannot: it notices its loss, makes
sure that the agents end, and concludes.
"""

import contextlib
import math
import os
import time
from collections import deque
from typing import Protocol

from psboot.backends.agent_processes import AgentProcesses
from psboot.backends.slurm_backend import fingerprint_of
from psboot.base.clock import Clock
from psboot.base.text import exit_words
from psboot.coordinator.shared.blame import agent_ended, node_failure
from psboot.launcher.supervising.streams import Line, Signals, Streams
from psboot.protocol import events
from psboot.protocol.agent_lines import NOTE_PREFIX, AgentLine, parse_agent_line
from psboot.protocol.messages import AgentGone, Credit, Interrupt
from psboot.runs.conclusion import conclude, needs_slurm
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.slurm import hostlist, srun_messages
from psboot.slurm.jobs import Job, JobInfo
from psboot.slurm.user_options import cluster_asked_for
from psboot.spec.settings import Settings

# What agents get, beyond the grace, to clean up and leave.
_LEAVE_SECONDS = 60
# What srun gets to end by itself, and again once it has been told to.
_SRUN_SECONDS = 2
_STEP_SECONDS = 0.25
_WAKING_SECONDS = 5
# How long the last events are tried on a log that cannot be written.
_LOG_SECONDS = 5


class Viewer(Protocol):
    """Shows a run to somebody. None of this may block."""

    def observe(self, view: RunView, record: events.Record) -> None: ...

    def refresh(self, view: RunView) -> None: ...

    def say(self, text: str) -> None: ...


class Supervisor:
    """Follows one launch. Call `step` while `running`, and then `conclusion`."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        agents: AgentProcesses,
        signals: Signals,
        viewer: Viewer,
    ) -> None:
        self._log = EventLog(folder, settings.submission)
        self.view = RunView(self._log.read())
        self.agents = agents
        self._settings = settings
        self.viewer = viewer
        self._streams = Streams(agents.processes)
        self._streams.wake_on(signals.descriptor)
        self._output: deque[str] = deque(maxlen=20)
        self._greeted: dict[int, str] = {}
        self._first_node = ""
        self._departed: set[int] = set()
        # Nodes that Slurm took away before any agent had said which place was theirs.
        self._down_unplaced: list[str] = []
        self._launched = False
        self._lost: events.Failure | None = None
        self._expect_word_by = self._end_at = self._abandon_at = math.inf
        self._ending = self._abandoned = False
        self._clock = Clock(time.monotonic(), 2 * _STEP_SECONDS)
        self._suspended_at = ""
        self._credited = 0
        self._next_write = 0.0
        # The live records that have the latest time; times are rounded, so there can be several.
        self._latest: list[events.Record] = []
        self._give_credit()

    @property
    def running(self) -> bool:
        return self._streams.open and not self._abandoned

    @property
    def has_agents(self) -> bool:
        return bool(self._greeted)

    def record(self, event: events.Event) -> None:
        record = self._log.record(event)
        self._write(record.line())
        self._apply(record)

    def finish_log(self) -> None:
        """Write what could not be written so far. If that still fails, say so."""
        deadline = time.monotonic() + _LOG_SECONDS
        while (error := self._write()) and os.path.isdir(self._settings.run_dir):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        if error:
            self.viewer.say(f"the end of this run could not be recorded: {error.strerror}")

    def stop(self, why: events.Interrupted, grace: float | None = None) -> None:
        """Begin an orderly stop. `grace` takes the place of --grace."""
        self.record(why)
        self.agents.tell(Interrupt("cancel", grace, is_deadline=why.state != "cancelled"))
        self._end_within((grace or self._settings.grace) + _LEAVE_SECONDS if self._launched else 0)

    def kill(self) -> None:
        self.agents.tell(Interrupt("kill"))
        self._end_within(_SRUN_SECONDS)

    def step(self) -> None:
        lines = list(self._streams.read(_STEP_SECONDS))
        self._clock.advance(time.monotonic())
        for line in lines:
            self._read(line)
        if self._streams.live_bytes - self._credited > self._streams.live_room // 4:
            self._give_credit()
        if self._log.unwritten and time.monotonic() > self._next_write:
            self._write()
        now = self._clock.now
        # Only with nothing left to read is the silence not of our own making.
        if not lines and self._clock.has_passed(self._expect_word_by):
            self._coordinator_is_silent()
        if self._outcome or self._lost:
            self._wait_only_for_the_reachable()
        if now >= self._end_at and not self._ending:
            self._ending, self._abandon_at = True, now + _SRUN_SECONDS
            self.agents.end()
        elif now > self._abandon_at:
            self._abandoned = True
            self.agents.abandon()

    def conclusion(self) -> tuple[events.Ended, JobInfo | None]:
        """Return the last event, not yet recorded, and what Slurm said if it had to be asked."""
        for process in self.agents.processes:
            process.wait()
        self.catch_up()
        job = self.agents.job
        info = job.info_if_known() if job and needs_slurm(self.view) else None
        # After we ended the job, Slurm's "cancelled" is only an echo.
        judged = None if self._ending else info
        return conclude(self.view, judged, self._lost, self._output), info

    def catch_up(self) -> None:
        """Take from the log a `psboot cancel`, and what we missed of the live stream."""
        is_cut_short = not (self._outcome or self._lost)
        records = []
        with contextlib.suppress(OSError):
            records = list(self._log.read())
        for record in records:
            event = record.event
            is_later = not self._latest or record.time >= self._latest[0].time
            if isinstance(event, events.Interrupted) and event.by == "user":
                self.view.apply(record)
            elif is_cut_short and record.launch and is_later and record not in self._latest:
                self._launched = True
                self._apply(record)

    def _write(self, lines: bytes = b"") -> OSError | None:
        self._next_write = time.monotonic() + 1
        try:
            self._log.append(lines)
        except OSError as error:
            return error
        return None

    def _give_credit(self) -> None:
        self._credited = self._streams.live_bytes
        self.agents.tell(Credit(self._credited + self._streams.live_room))

    @property
    def _outcome(self) -> events.Outcome | None:
        return self.view.launch.outcome if self._launched and self.view.launch else None

    def _apply(self, record: events.Record) -> None:
        self.view.apply(record)
        self.viewer.observe(self.view, record)

    def _read(self, line: Line) -> None:
        if line.text is None:
            if node := self.agents.node_of(line.source):
                fate = "it " + exit_words(self.agents.processes[line.source].wait())
                self._agent_ended(line.source, node, fate)
        elif not line.is_stderr and (record := events.Record.parse(line.text)):
            self._read_record(record)
        elif not line.is_stderr and line.text.startswith(b'{"time":'):
            return  # The coordinator left in the middle of a line; the log has it whole.
        elif text := line.text.decode(errors="replace").strip():
            self._read_text(text)

    def _read_record(self, record: events.Record) -> None:
        self._launched = True
        if isinstance(record.event, events.Unlogged):
            self._write(record.event.lines.encode())
            return
        self._latest = [*(each for each in self._latest if each.time == record.time), record]
        self._apply(record)
        self._place_down_nodes()
        if isinstance(record.event, events.Outcome):
            self._give_credit()  # It tells the coordinator that we are awake.
        waits = not (self._outcome or self._lost)
        self._expect_word_by = self._clock.now + self._settings.node_timeout if waits else math.inf

    def _read_text(self, text: str) -> None:
        if said := parse_agent_line(text):
            self._agent_said(said)
        elif text.startswith(NOTE_PREFIX):
            self.record(events.Note(text.removeprefix(NOTE_PREFIX)))
        elif nodes := srun_messages.failed_nodes(text):
            for node in hostlist.expand(nodes):
                self._node_failed(node)
        elif job_id := srun_messages.queued_job(text):
            self._learn_job(job_id)
        elif srun_messages.step_waits(text):
            self.record(events.Note("waiting for the job's other steps to free their nodes"))
        elif not self._ending and not srun_messages.is_routine(text):
            self._output.append(text)
            for rank, node, fate in srun_messages.ended_agents(text):
                self._agent_ended(self._rank_of(node, rank), node, fate)
            state = srun_messages.stop_cause(text, was_queued=self.agents.job is not None)
            # A job that outlives nodes hears this from the one that has failed.
            is_one_node = state == "failed" and self._settings.survives_node_loss
            # salloc calls the ordinary end of a heterogeneous job a revocation.
            is_over = self._outcome and (self._outcome.state == "succeeded" or "revoked" in text)
            if state and not (is_one_node or is_over or self.view.interrupted):
                self.record(events.Interrupted(state, by="slurm"))
                self.agents.tell(Interrupt("signal"))

    def _node_failed(self, node: str) -> None:
        seen, rank = self.view.interrupted, self._rank_of(node, 0)
        if self._settings.survives_node_loss and rank:
            self._departed.add(rank)
            self.agents.tell(AgentGone(rank, "", is_down=True))
        elif self._settings.survives_node_loss and not self._launched and node != self._first_node:
            self._down_unplaced.append(node)
        # salloc's word of a revoked job can overtake the news of its cause.
        elif seen is None or (
            seen.by == "slurm" and seen.state in ("failed", "cancelled") and not seen.node
        ):
            self.record(events.Interrupted("failed", by="slurm", node=node))
            self.agents.tell(Interrupt("signal"))

    def _place_down_nodes(self) -> None:
        nodes, self._down_unplaced = self._down_unplaced, []
        for node in nodes:
            self._node_failed(node)

    def _rank_of(self, node: str, otherwise: int) -> int:
        """Go by name where possible: srun counts tasks within each component of a job."""
        if self._launched and self.view.launch and node in self.view.launch.event.nodes:
            return self.view.launch.event.nodes.index(node)
        return next((rank for rank, name in self._greeted.items() if name == node), otherwise)

    def _learn_job(self, job_id: str) -> None:
        if job_id and not self.agents.job:
            cluster = cluster_asked_for(self._settings)
            if not self.view.job:
                self.record(events.Queued(job_id, cluster))
            fingerprint = fingerprint_of(self._settings, self.view, self._log.folder)
            self.agents.job = Job(job_id, cluster, fingerprint)

    def _agent_said(self, said: AgentLine) -> None:
        if said.word == "bye":
            self._departed.add(said.rank)
            return
        if not self._greeted and not self._launched:
            self._expect_word_by = self._clock.now + self._settings.ready_timeout + _SRUN_SECONDS
        self._greeted[said.rank], self.agents.step = said.node, said.step
        self._first_node = said.first_node
        self._learn_job(said.job_id)
        self._place_down_nodes()

    def _agent_ended(self, rank: int, node: str, fate: str) -> None:
        if rank in self._departed or self._ending:
            return
        self._departed.add(rank)
        if rank:
            self.agents.tell(AgentGone(rank, fate, is_down=node in self._down_unplaced))
        else:
            self._lose_coordinator(node, agent_ended(fate, had_joined=self._launched))

    def _coordinator_is_silent(self) -> None:
        settings, job = self._settings, self.agents.job
        self._expect_word_by = self._clock.now + settings.node_timeout
        if job and (info := job.info_if_known()):
            # A job that has just been resumed has had no time to speak.
            before, self._suspended_at = self._suspended_at, info.suspended_at
            if info.state in ("SUSPENDED", "STOPPED") or before != info.suspended_at:
                self._expect_word_by += _WAKING_SECONDS
                return
        what = f"was lost: it was silent for {settings.node_timeout:g} s"
        if not self._launched:
            what = f"did not join within {settings.ready_timeout:g} s"
        self._lose_coordinator(self._first_node, what)

    def _lose_coordinator(self, node: str, what: str) -> None:
        self._expect_word_by = math.inf
        if not self._outcome and not self._lost:
            self._lost = node_failure(node, what)
        if self._launched:
            self.agents.ask_to_leave()

    def _wait_only_for_the_reachable(self) -> None:
        failure = self._lost or (self._outcome.failure if self._outcome else None)
        lost = failure.node if failure and failure.kind == "node" else None
        lost = (self.view.interrupted and self.view.interrupted.node) or lost
        launch = self.view.launch if self._launched else None
        joined = launch.gpu_counts.keys() - launch.left if launch else set()
        awaited = (node for rank, node in self._greeted.items() if rank not in self._departed)
        # The first node may be out for its GPUs, and still has the log to finish.
        joined |= {self._first_node} if self._outcome else set()
        lost = (
            None
            if self._outcome and lost == self._first_node and not self.view.interrupted
            else lost
        )
        if any(node in joined and node != lost for node in awaited):
            self._end_within(self._settings.grace + _LEAVE_SECONDS)
        elif len(self._departed) < self._settings.all_nodes or (launch and launch.left):
            self._end_within(0.5)
        else:
            self._end_within(5 * _SRUN_SECONDS)

    def _end_within(self, seconds: float) -> None:
        self._end_at = min(self._end_at, self._clock.now + seconds)
