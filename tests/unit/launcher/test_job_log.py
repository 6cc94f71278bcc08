"""The log of a detached run's job, before its agents start."""

from pathlib import Path

from psboot.launcher.supervising import job_log
from psboot.protocol import events
from psboot.runs.folder import RunFolder
from psboot.spec.settings import Settings


def test_an_event_is_logged_once_when_the_disk_is_back(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    log = job_log.JobLog(Settings("x", folder.path), folder, patience=60)
    # The log cannot be written until the first wait, which makes its folder.
    monkeypatch.setattr(job_log.time, "sleep", lambda _: Path(folder.meta).mkdir())
    log.log(events.Note("once"))

    assert log.view.notes == ["once"]
