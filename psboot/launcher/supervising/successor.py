"""Queues, steers and cancels the job that takes over a detached run from the current one."""

import contextlib
import os
from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import replace

from psboot.base.hidden_variables import with_hidden
from psboot.protocol import events
from psboot.runs.view import RunView
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.environment import client_environment
from psboot.slurm.job_plan import JobPlan
from psboot.slurm.jobs import Job, JobFingerprint
from psboot.slurm.request import sbatch_request
from psboot.slurm.user_options import grouped, job_name
from psboot.spec.settings import Settings

# These say when the run may begin, which it has by now.
_FIRST_JOB_ONLY = (
    *("--dependency", "-d", "--kill-on-invalid-dep", "--hold", "-H", "--begin", "-b"),
    *("--wait", "-W"),
)


class Recording(Protocol):
    """A run whose new events go to its log and to its view."""

    view: RunView

    def record(self, event: events.Event) -> None: ...


def job_of_submission(settings: Settings, job_id: str) -> Job:
    """Return another job of this submission, which is never mistaken for a later one of that id."""
    return Job(
        job_id, fingerprint=JobFingerprint(settings.submission, job_name(settings), os.geteuid())
    )


def submit_after(settings: Settings, job: Job, others: Sequence[str] = ()) -> Job:
    """Queue the run again, to start when `job` and the `others` have ended. Raises SlurmError."""
    kept = (words for name, words in grouped(settings.slurm_arg) if name not in _FIRST_JOB_ONLY)
    options = (
        *(w for words in kept for w in words),
        f"--dependency=afterany:{':'.join([job.id, *others])}",
    )
    later = replace(JobPlan.of(settings), slurm_arg=options)
    request = sbatch_request(later, later.role_command("node"))
    env = client_environment(with_hidden(os.environ), new_job=True)
    return Job.from_sbatch(call(request.argv, env, request.script))


class Successor:
    """The next job of a chain, as the batch script of the current `job` sees it."""

    def __init__(self, settings: Settings, job: Job) -> None:
        self._settings, self._job = settings, job
        self._problem: SlurmError | None = None
        self._avoided: list[str] = []

    def queue(self, run: Recording) -> None:
        """Try to queue the successor. Until that works, a requeue takes its place."""
        try:
            successor = self._find_unrecorded() or submit_after(self._settings, self._job)
        except SlurmError as error:
            if self._problem is None:
                run.record(events.Note(self._refusal_note(error), is_warning=True))
            self._problem = error
            return
        run.record(events.SuccessorQueued(successor.id))
        self._avoided = []
        # Slurm's own requeue would hold the successor up, and takes minutes longer.
        with contextlib.suppress(SlurmError):
            self._job.update("Requeue=0")

    def avoid_lost_nodes(self, run: Recording, failure: events.Failure | None = None) -> None:
        failures = (*run.view.earlier_failures, failure)
        lost = [f.node for f in failures if f and f.node and f.kind == "node"]
        if run.view.successor and lost != self._avoided:
            self._avoided = lost
            keep_off(
                self._settings, run, job_of_submission(self._settings, run.view.successor), lost
            )

    def is_gone(self, view: RunView) -> bool:
        """Tell whether somebody has cancelled the successor."""
        with contextlib.suppress(SlurmError):
            info = job_of_submission(self._settings, view.successor).info()
            return info is None or info.over
        return False

    def cancel(self, view: RunView) -> None:
        """If this fails, the successor finds that the run has ended, and exits at once."""
        with contextlib.suppress(SlurmError):
            job = (
                job_of_submission(self._settings, view.successor)
                if view.successor
                else self._find_unrecorded()
            )
            if job and job.id != self._job.id:
                job.cancel()

    def _find_unrecorded(self) -> Job | None:
        """Return the job that an sbatch which timed out may have left."""
        fingerprint = job_of_submission(self._settings, "").fingerprint
        if not (self._problem and self._problem.unanswered and fingerprint):
            return None
        others = (job for job in Job.find_all(fingerprint) if job.id != self._job.id)
        return next((job for job in others if (info := job.info()) and info.waiting), None)

    def _refusal_note(self, error: SlurmError) -> str:
        info = self._job.info_if_known()
        instead = "psboot keeps trying, and otherwise requeues this one"
        if info and not info.may_requeue:
            instead = "this one cannot be requeued either, so the run may end with it"
        return f"warning: the next job could not be queued ({error}); {instead}"


def keep_off(settings: Settings, run: Recording, job: Job, nodes: Sequence[str]) -> None:
    """Exclude lost nodes from a job that has yet to start, as far as enough others remain."""
    info = job.info_if_known() if nodes else None
    # Where it cannot keep off all, the one that was lost last matters most.
    tries = dict.fromkeys((tuple(nodes), tuple(nodes[-1:])))
    if nodes and not (info and any(job.avoid(own, info, settings.worker_nodes) for own in tries)):
        why = "too few other nodes" if info else "Slurm does not answer"
        run.record(events.Note(f"the job cannot avoid {nodes[-1]}: {why}"))
