"""The start of a detached run's job."""

from pathlib import Path

from psboot.launcher.supervising import takeover
from psboot.protocol import events
from psboot.runs.folder import RunFolder
from psboot.slurm.jobs import Job
from psboot.spec.settings import Settings


def test_an_event_is_logged_once_when_the_disk_is_back(tmp_path, monkeypatch):
    folder = RunFolder(str(tmp_path))
    job = takeover.Takeover(Settings("x", folder.path), folder, Job("1"))
    # The log cannot be written until the first wait, which makes its folder.
    monkeypatch.setattr(takeover.time, "sleep", lambda _: Path(folder.meta).mkdir())
    job.record(events.JobStarted("mark"))

    assert job.view.progress_at_starts == ["mark"]
