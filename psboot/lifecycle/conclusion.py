"""Decides how a run ended, from the coordinator's outcome and from the Slurm job's state."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from psboot.base.text import size
from psboot.protocol.events import Ended, Failure, Outcome
from psboot.runs.hints import hint_for
from psboot.runs.view import RunView
from psboot.slurm.jobs import FINAL_STATES, JobInfo
from psboot.slurm.refusals import policy_advice
from psboot.slurm.srun_messages import failed_prolog

_OVER_MEMORY = re.compile(r"exceeded memory limit \(([0-9]+) > ([0-9]+)\)")
_REFUSAL = re.compile(r"Unable to (allocate resources|create step)|submit/allocate failed")


def exit_status(state: str) -> int:
    return {"succeeded": 0, "cancelled": 130}.get(state, 1)


def needs_slurm(view: RunView) -> bool:
    """Tell whether only Slurm can say why the run stopped."""
    outcome = _outcome(view)
    return not view.cancel_requested and (outcome is None or outcome.state == "interrupted")


def conclude(
    view: RunView, job: JobInfo | None, lost: Failure | None = None, output: Sequence[str] = ()
) -> Ended:
    """Return the run's last event.

    `lost` is the coordinator's failure as the supervisor saw it, and `output` is what Slurm
    printed.
    """
    outcome = None if lost else _outcome(view)
    failure = outcome.failure if outcome else lost
    if outcome and outcome.state == "succeeded":
        return Ended("succeeded")
    if not view.cancel_requested and (
        hidden := _over_the_memory_limit(view, output) or _failed_launch(job, output)
    ):
        return Ended("failed", hidden)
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
        return Ended(stopped_as)
    if failure is None and outcome and not stopped_as:
        return Ended("cancelled")  # Someone signalled an agent.
    if view.interrupted and view.interrupted.node:
        # The node's loss may have killed tasks before Slurm reported it, so blame the node.
        node = view.interrupted.node
        failure = Failure("node", f"node {node} was lost: Slurm set it DOWN", node)
    if failure is None and job and job.lost_batch_host:
        failure = _lost_first_node(job.lost_batch_host)
    failure = failure or _unexplained_failure(view, job, node_failed=stopped_as is not None)
    if (
        refusal := next((line for line in output if _REFUSAL.search(line)), None)
        if not view.launch or view.launch.over
        else None
    ):
        reason = f"Slurm refused the request: {refusal.rpartition('error: ')[2]}"
        failure = Failure("setup", reason, hint=policy_advice("\n".join(output)))
    if failure.role is None and output and not failure.log:
        failure = replace(failure, last_lines=tuple(output), hint=hint_for(output) or failure.hint)
    return Ended("failed", failure)


def infer_ending(
    view: RunView, job: JobInfo | None, output: Sequence[str] = (), *, is_detached: bool = True
) -> Ended:
    """Return the last event of a run whose job has ended, and whose supervisor has recorded none."""
    ended, launch = conclude(view, job, output=output), view.launch
    # When the batch script dies, the agents stop as if they had been cancelled.
    is_unasked = not view.interrupted and (job is None or job.state != "CANCELLED")
    if is_detached and ended.state == "cancelled" and is_unasked:
        node_failed = job is not None and job.state == "NODE_FAIL"
        ended = Ended("failed", _unexplained_failure(view, job, node_failed=node_failed))
    # A supervisor on a sound node would have ended the job before Slurm did. A coordinator that is
    # cut off takes the other nodes for lost.
    is_unclear = ended.failure and ended.failure.kind == "node" and not view.interrupted
    # Slurm forgets a job within minutes, and then the batch script's silence is the only evidence.
    has_lost_script = job.state == "NODE_FAIL" if job else is_detached
    if is_unclear and has_lost_script and launch and not launch.over:
        ended.failure = _lost_first_node((job and job.batch_host) or launch.event.nodes[0])
    return replace(ended, is_inferred=True)


def _lost_first_node(node: str) -> Failure:
    hint = "No spare can stand in for the first node. Only a further job (--max_jobs) outlives it."
    return Failure("node", f"node {node} was lost, with the batch script", node, hint=hint)


def _outcome(view: RunView) -> Outcome | None:
    """Return the coordinator's outcome, unless that was in an earlier job."""
    return view.launch.outcome if view.launch and not view.launch.over else None


def _over_the_memory_limit(view: RunView, output: Sequence[str]) -> Failure | None:
    """Return the failure if Slurm killed the step for memory, which it reports as a cancel."""
    match = next(filter(None, map(_OVER_MEMORY.search, output)), None)
    if match is None:
        return None
    used, limit = size(int(match[1])), size(int(match[2]))
    reason = f"Slurm killed the run for memory: a node's tasks used {used}, and the job's limit is {limit}"
    peaks = {name: task.vitals.peak_memory or 0 for name, task in view.tasks.items() if task.vitals}
    if any(peaks.values()):
        largest = max(peaks, key=peaks.__getitem__)
        reason += f"; the largest was {largest}, with a peak of {size(peaks[largest])}"
    return Failure("setup", reason, last_lines=(match.string,), hint=hint_for(["oom-kill"]))


def _failed_launch(job: JobInfo | None, output: Sequence[str]) -> Failure | None:
    """Return why Slurm could not start the job. It may report that as a cancel, too."""
    if node := next(filter(None, map(failed_prolog, output)), job and job.failed_prolog):
        hint = "Slurm takes such a node out of service. Submit the run again, and tell your admins."
        return Failure("node", f"the site's prolog failed on {node}", node, hint=hint)
    # Later releases report this as signal 53.
    has_failed_to_launch = job and job.reason.startswith(("JobLaunchFailure", "RaisedSignal:53("))
    if job and job.over and has_failed_to_launch and not output:
        where = f" on {job.batch_host}" if job.batch_host else ""
        return Failure(
            "setup",
            f"Slurm could not start the batch script{where}: most likely it could not open "
            "logs/batch.out in the run folder",
            hint="--base_folder must be on a file system that all nodes share and can write to.",
        )
    return None


def _stopped_as(view: RunView, job: JobInfo | None) -> str | None:
    """Return the final state of a run that was stopped from outside, or None if it was not."""
    interrupted = view.interrupted
    if interrupted and (interrupted.by != "slurm" or interrupted.state != "cancelled"):
        return interrupted.state
    if job and job.preempted:
        return "preempted"
    if job and job.reason == "TimeLimit":
        return "timed_out"
    if job and (FINAL_STATES.get(job.state, "failed") != "failed" or job.state == "NODE_FAIL"):
        return FINAL_STATES[job.state]
    return interrupted.state if interrupted else None


def _unexplained_failure(view: RunView, job: JobInfo | None, *, node_failed: bool) -> Failure:
    """Say as much as is known of a run whose coordinator has given no outcome."""
    state = job.state if job else ""
    if node_failed or state == "BOOT_FAIL":
        return Failure("node", "Slurm ended the job because a node failed")
    if state == "OUT_OF_MEMORY":
        return Failure("setup", "Slurm killed the job for memory", hint=hint_for(["oom-kill"]))
    reason = "the job ended before psboot had started on its nodes"
    if view.launch and not view.launch.over:
        reason = "psboot's own processes were killed before they could record why the run ended"
    if job:
        return Failure(
            "setup", f"{reason}; Slurm says {state}" + f" ({job.reason})" * bool(job.reason)
        )
    hint = view.job and f"If your site keeps accounts, `sacct -j {view.job.job_id}` may say more."
    return Failure("setup", reason, hint=hint or None)
