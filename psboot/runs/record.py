"""Reads a run's settings and event log from its folder, without asking Slurm."""

import contextlib
import os
from typing import Protocol

from msgspec.structs import replace

from psboot.base.errors import Refused
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import DamagedRunError, RunFolder
from psboot.runs.view import RunView
from psboot.spec.settings import Settings
from psboot.spec.submission import owner_of


class KnownRun(Protocol):
    """A submitted run, as far as a process has read it."""

    settings: Settings
    view: RunView
    folder: RunFolder


class RunRecord:
    """A run's settings and the view over its log. It never writes. Raises Refused."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.view = RunView()
        # The log's last record is an ending, which the view did not have to work out.
        self.is_end_logged = False
        self._log = EventLog(folder)
        self._read_settings()

    @property
    def log_size(self) -> int:
        """Return how many bytes of the log have been read."""
        return self._log.offset

    @property
    def moved_from(self) -> str | None:
        """Return the path that the run was submitted at, if this folder is somewhere else."""
        with contextlib.suppress(OSError):
            if os.path.samefile(self._submitted_path, self.folder.path):
                return None
        return self._submitted_path

    @property
    def original(self) -> str | None:
        """Return the folder that this one was copied from, if it still holds the submission."""
        source = self.moved_from
        return source if source and owner_of(source) == self.settings.submission else None

    def read(self) -> list[events.Record]:
        """Apply the log's new records to the view, and return them."""
        try:
            records = list(self._log.read())
        except PermissionError as error:
            raise Refused(f"cannot read {self.folder.events}: {error.strerror}.") from None
        except OSError as error:
            raise DamagedRunError(self.folder, f"events.jsonl: {error.strerror}") from None
        self.view.update(records)
        self.view.has_gaps = self._log.damaged_lines > 0
        self.is_end_logged = (
            isinstance(records[-1].event, events.Ended) if records else self.is_end_logged
        )
        self._read_vitals()
        submitted = self.view.submitted
        if submitted and submitted.submission != self.settings.submission:
            self._read_settings()  # The run has been submitted again.
        if submitted and submitted.run_dir not in ("", self.folder.path):
            for failure in (getattr(record.event, "failure", None) for record in records):
                if failure and failure.log:
                    failure.log = os.path.join(self.folder.logs, os.path.basename(failure.log))
        return records

    def _read_vitals(self) -> None:
        if not (self.view.live and self.view.launch):
            return
        with contextlib.suppress(OSError), open(self.folder.vitals, "rb") as file:
            match events.Record.parse(file.read()):
                case events.Record(_, self.view.launch.name, events.Vitals() as vitals):
                    self.view.take_vitals(vitals)

    def _read_settings(self) -> None:
        settings = self.folder.read_settings()
        self._submitted_path = settings.run_dir
        self.settings = replace(settings, run_dir=self.folder.path)
