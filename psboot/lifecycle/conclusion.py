"""Works out how a launch ended, from the coordinator's outcome and from the job's state."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.text import size
from psboot.lifecycle.scheduler import JobEnd, JobPhase, JobState, Notice
from psboot.protocol.events import Failure, GivenUp, Outcome
from psboot.runs.hints import hint_for
from psboot.runs.view import RunView

_STATES = {
    JobEnd.CANCELLED: "cancelled",
    JobEnd.PREEMPTED: "preempted",
    JobEnd.TIME_LIMIT: "timed_out",
    JobEnd.NODE_FAILURE: "failed",
}


class Ending(Struct, frozen=True):
    """How a launch has ended. The run ends so too, unless it goes on in another job."""

    state: str
    failure: Failure | None = None
    given_up: GivenUp | None = None
    # The job has gone without a word, and no task is known to be at fault.
    is_job_lost: bool = False


def exit_status(state: str) -> int:
    return {"succeeded": 0, "cancelled": 130}.get(state, 1)


def needs_scheduler(view: RunView) -> bool:
    """Tell whether only the scheduler can say why the run stopped."""
    outcome = _outcome(view)
    return not view.cancel_requested and (outcome is None or outcome.state == "interrupted")


def conclude(
    view: RunView, job: JobState, lost: Failure | None = None, output: Sequence[Notice] = ()
) -> Ending:
    """Return how the launch has ended.

    `lost` is the coordinator's failure as the supervisor saw it, and `output` is what the
    scheduler printed.
    """
    outcome = None if lost else _outcome(view)
    failure = outcome.failure if outcome else lost
    if outcome and outcome.state == "succeeded":
        return Ending("succeeded")
    if not view.cancel_requested and (
        hidden := _over_the_memory_limit(view, output) or _failed_launch(job, output)
    ):
        return Ending("failed", hidden)
    stopped_as = _stopped_as(view, job)
    # If the coordinator still blames a task, the task failed before the time-limit warning.
    by_warning = view.interrupted is not None and view.interrupted.by == "psboot"
    # Without a launcher, the coordinator itself cancels a job that has lost a node.
    cancelled_itself = (
        stopped_as == "cancelled" and not view.cancel_requested and outcome is not None
    )
    failure_came_first = failure and (
        (by_warning and failure.role) or (cancelled_itself and failure.kind == "node")
    )
    if stopped_as and stopped_as != "failed" and not failure_came_first:
        return Ending(stopped_as)
    if failure is None and outcome and not stopped_as:
        return Ending("cancelled")  # Someone signalled an agent.
    if view.interrupted and view.interrupted.node:
        # The node's loss may have killed tasks before Slurm reported it, so blame the node.
        node = view.interrupted.node
        failure = Failure("node", f"node {node} was lost: Slurm set it DOWN", node)
    if failure is None and job.has_lost_batch_host:
        failure = _lost_first_node(job.batch_host)
    failure = failure or _unexplained_failure(view, job, node_failed=stopped_as is not None)
    has_launch = view.launch and not view.launch.over
    if not has_launch and (refusal := next(filter(None, (n.refusal for n in output)), None)):
        failure = replace(refusal, hint=next(filter(None, (n.advice for n in output)), None))
    if failure.role is None and output and not failure.log:
        lines = tuple(notice.problem for notice in output)
        failure = replace(failure, last_lines=lines, hint=hint_for(lines) or failure.hint)
    is_too_large = not view.launch and any(notice.is_too_large for notice in output)
    return Ending("failed", failure, GivenUp.TOO_LARGE if is_too_large else None)


def infer_ending(
    view: RunView, job: JobState, output: Sequence[Notice] = (), *, is_detached: bool = True
) -> Ending:
    """Return how a launch has ended whose job is over, and whose supervisor has said nothing."""
    ending, outcome = conclude(view, job, output=output), _outcome(view)
    launch = view.launch if view.launch and not view.launch.over else None
    has_lost_node = job.cause is JobEnd.NODE_FAILURE
    # When the batch script dies, the agents stop as if they had been cancelled.
    is_asked = job.cause is JobEnd.CANCELLED if job.is_known else view.interrupted
    if is_detached and ending.state == "cancelled" and not (is_asked or view.cancel_requested):
        ending = Ending("failed", _unexplained_failure(view, job, node_failed=has_lost_node))
    # A supervisor on a sound node would have ended the job before Slurm did. A coordinator that is
    # cut off takes the other nodes for lost.
    is_unclear = ending.failure and ending.failure.kind == "node" and not view.interrupted
    # Slurm forgets a job within minutes, and then the batch script's silence is the only evidence.
    has_lost_script = has_lost_node if job.is_known else is_detached
    if is_unclear and has_lost_script and launch:
        ending = replace(ending, failure=_lost_first_node(job.batch_host or launch.event.nodes[0]))
    is_lost = not (outcome and outcome.failure) if launch else job.phase is JobPhase.FORGOTTEN
    return replace(ending, is_job_lost=is_lost)


def lost_job(job: str) -> Ending:
    """Return the ending of a job that the scheduler has forgotten while it ran."""
    failure = Failure("setup", f"Slurm has lost job {job}, as it can after a crash")
    return Ending("failed", failure, is_job_lost=True)


def _lost_first_node(node: str) -> Failure:
    hint = "No spare can stand in for the first node. Only a further job (--max_jobs) outlives it."
    return Failure("node", f"node {node} was lost, with the batch script", node, hint=hint)


def _outcome(view: RunView) -> Outcome | None:
    """Return the coordinator's outcome, unless that was in an earlier job."""
    return view.launch.outcome if view.launch and not view.launch.over else None


def _over_the_memory_limit(view: RunView, output: Sequence[Notice]) -> Failure | None:
    """Return the failure if Slurm killed the step for memory, which it reports as a cancel."""
    notice = next((notice for notice in output if notice.over_memory), Notice())
    if notice.over_memory is None:
        return None
    used, limit = map(size, notice.over_memory)
    reason = f"Slurm killed the run for memory: a node's tasks used {used}, and the job's limit is {limit}"
    peaks = {name: task.vitals.peak_memory or 0 for name, task in view.tasks.items() if task.vitals}
    if any(peaks.values()):
        largest = max(peaks, key=peaks.__getitem__)
        reason += f"; the largest was {largest}, with a peak of {size(peaks[largest])}"
    return Failure("setup", reason, last_lines=(notice.problem,), hint=hint_for(["oom-kill"]))


def _failed_launch(job: JobState, output: Sequence[Notice]) -> Failure | None:
    """Return why Slurm could not start the job. It may report that as a cancel, too."""
    if node := next((n.failed_prolog for n in output if n.failed_prolog), job.failed_prolog):
        hint = "Slurm takes such a node out of service. Submit the run again, and tell your admins."
        return Failure("node", f"the site's prolog failed on {node}", node, hint=hint)
    if job.cause is JobEnd.FAILED_LAUNCH and not output:
        where = f" on {job.batch_host}" if job.batch_host else ""
        return Failure(
            "setup",
            f"Slurm could not start the batch script{where}: most likely it could not open "
            "logs/batch.out in the run folder",
            hint="--base_folder must be on a file system that all nodes share and can write to.",
        )
    return None


def _stopped_as(view: RunView, job: JobState) -> str | None:
    """Return the final state of a run that was stopped from outside, or None if it was not."""
    interrupted = view.interrupted
    if interrupted and (interrupted.by != "slurm" or interrupted.state != "cancelled"):
        return interrupted.state
    if job.cause in _STATES:
        return _STATES[job.cause]
    return interrupted.state if interrupted else None


def _unexplained_failure(view: RunView, job: JobState, *, node_failed: bool) -> Failure:
    """Say as much as is known of a run whose coordinator has given no outcome."""
    if node_failed or job.cause is JobEnd.BOOT_FAILURE:
        return Failure("node", "Slurm ended the job because a node failed")
    if job.cause is JobEnd.OUT_OF_MEMORY:
        return Failure("setup", "Slurm killed the job for memory", hint=hint_for(["oom-kill"]))
    reason = "the job ended before psboot had started on its nodes"
    if view.launch and not view.launch.over:
        reason = "psboot's own processes were killed before they could record why the run ended"
    if job.is_known:
        return Failure("setup", f"{reason}; Slurm says {job.words}")
    hint = view.job and f"If your site keeps accounts, `sacct -j {view.job.job_id}` may say more."
    return Failure("setup", reason, hint=hint or None)
