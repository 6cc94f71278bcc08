"""Choosing the root cause among everything that went wrong."""

import enum
import re
import signal
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from psboot.base.text import counted, exit_words, listed, size
from psboot.plan.frameworks import framework_of, task_title
from psboot.plan.roles import TRIAL, Role, Stage
from psboot.plan.tasks import Task
from psboot.protocol.events import Failure
from psboot.protocol.messages import NodeFailed, TaskExited
from psboot.runs.hints import TRACEBACK, cluster_flags_hint, error_line, hint_for, lost_a_peer
from psboot.spec.paths import RunPaths
from psboot.spec.settings import Settings

_WAITS_FOR_OTHERS = (
    r"tensorflow/python/(client/session|eager/|distribute/|training/(session_manager|server_lib))"
    r"|torch/(distributed|autograd|nn/parallel)/"
)


# A task most likely survived a traceback that is older than this, or further from the end.
_TRACEBACK_SECONDS, _TRACEBACK_LINES = 300, 60
# How long to wait for the root cause after a task has died of a lost connection.
SETTLE_SECONDS = 2
SET_DOWN = "was lost: Slurm set it DOWN"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class Evidence(enum.IntEnum):
    """How much a failure looks like a cause, best first."""

    CAUSE = enum.auto()
    # The task was already failing when it was asked to stop, but had not exited yet.
    DYING = enum.auto()
    # The task died of a lost connection.
    FOLLOWER = enum.auto()


class Suspect(Struct):
    """A failure that may be the root cause, and the time at which it happened."""

    time: float
    failure: Failure
    evidence: Evidence = Evidence.CAUSE


def root_cause(suspects: Sequence[Suspect]) -> Failure:
    """Pick the earliest suspect with the best evidence, and count the tasks that followed it."""
    first = min(suspects, key=lambda suspect: (suspect.evidence, suspect.time))
    others = (s for s in suspects if s is not first and s.evidence is not Evidence.DYING)
    return replace(
        first.failure,
        followers=first.failure.followers + sum(s.failure.kind == "task" for s in others),
    )


def with_early_exits(
    settings: Settings, failure: Failure, finished: Sequence[Task], task_count: int
) -> Failure:
    """Blame or mention tasks that exited with 0 before the others hung or lost a connection."""
    is_effect = failure.kind == "task" and lost_a_peer(failure.last_lines, failure.exit_code)
    if not finished or not (is_effect or failure.kind == "hang"):
        return failure
    if is_effect and 2 * len(finished) <= task_count:
        first = finished[0]
        exited = TaskExited(first.name, 0, 0, 0)
        return replace(
            task_failure(settings, first, exited, "left early, with code 0"),
            hint=f"The others still needed it: {failure.reason}, having lost a connection. "
            "Uneven data or step counts make one task finish first.",
            followers=failure.followers + 1,
        )
    names = listed((f"{task.name} on {task.node}" for task in finished), 3)
    return replace(failure, reason=f"{failure.reason}, after {names} had left with code 0")


def task_failure(settings: Settings, task: Task, exited: TaskExited, what: str = "") -> Failure:
    if exited.has_lingered:
        what = what or "raised an error, and was killed since a thread or a child kept it alive"
    what = what or exit_words(exited.exit_code or 0)
    hint = hint_for(exited.last_lines, exited.exit_code)
    framework = framework_of(settings)
    gets_flags = framework.takes_cluster_flags and framework.role_of(task).is_in_framework
    if gets_flags and settings.append_flags:
        hint = cluster_flags_hint(exited.last_lines, settings) or hint
    if _was_killed(exited) and not exited.asked:
        what, hint = _with_memory(exited, what, hint)
    if exited.full_disk:
        what, hint = f"{what}, and {exited.full_disk}", hint_for(["No space left on device"])
    if exited.gpu_faults:
        what += ", and its " + listed(f"GPU {gpu} {why}" for gpu, why in exited.gpu_faults.items())
        hint = gpu_fault_failure(task.node, exited.gpu_faults).hint
    return Failure(
        "task",
        f"{task_title(settings, task)} on {task.node} {what}",
        task.node,
        task.role if task.trial is None else TRIAL.name,
        task.index if task.trial is None else task.trial,
        exited.exit_code,
        exited.last_lines,
        RunPaths(settings.run_dir).task_log(task.name),
        hint,
    )


def _was_killed(exited: TaskExited) -> bool:
    """Tell whether SIGKILL ended the task or, judging by its output, one of its children."""
    mention = re.search(r"\bKilled\b|SIGKILL", "\n".join(exited.last_lines[-5:]))
    return exited.exit_code in (-signal.SIGKILL, 128 + signal.SIGKILL) or bool(mention)


def _with_memory(exited: TaskExited, what: str, hint: str | None) -> tuple[str, str | None]:
    peak = exited.vitals.peak_memory if exited.vitals else None
    figures = [f"its peak was {size(peak)}"] if peak else []
    figures += (
        [f"the job's limit on the node is {size(limit)}"] if (limit := exited.memory_limit) else []
    )
    if not exited.memory_kills:
        return what, f"{hint} Here {', and '.join(figures)}." if hint and figures else hint
    evidence = f"the job's cgroup counts {counted(exited.memory_kills, 'out-of-memory kill')}"
    return f"{what}, for memory: {'; '.join([evidence, *figures])}", hint_for(["oom-kill"])


def task_suspect(settings: Settings, task: Task, exited: TaskExited, time: float) -> Suspect:
    """Return the suspect for a task that failed by itself and exited at `time`."""
    if exited.exit_code == 1:  # Python may take long from an uncaught error to its exit.
        time -= _seconds_since_error(exited) or 0
    is_follower = lost_a_peer(exited.last_lines, exited.exit_code) and not exited.gpu_faults
    evidence = Evidence.FOLLOWER if is_follower else Evidence.CAUSE
    return Suspect(time, task_failure(settings, task, exited), evidence)


def dying_suspect(
    settings: Settings, task: Task, exited: TaskExited, time: float
) -> Suspect | None:
    """Return a suspect for a stopped task, if it seems to have been failing before the stop."""
    code, since = exited.exit_code or 0, _seconds_since_error(exited)
    if not code or lost_a_peer(exited.last_lines, 1):
        return None
    if since is not None:
        ended_in_error = re.match(r"[\w.]*(Error|Exception)\b", exited.last_lines[-1])
        evidence = Evidence.CAUSE if code == 1 and ended_in_error else Evidence.DYING
        failure = task_failure(settings, task, exited, "raised an error, and was slow to exit")
        return Suspect(time - since, replace(failure, hint=hint_for(exited.last_lines)), evidence)
    # A handler of the stop signal exits with 0, 1 or 128 and more.
    if 1 < code < 128 or -code in _CRASHES:
        return Suspect(time, task_failure(settings, task, exited), Evidence.DYING)
    return None


def _seconds_since_error(exited: TaskExited) -> float | None:
    """Return how long before its exit a task printed the traceback that its output ends with."""
    if exited.raised_at is None or exited.time - exited.raised_at > _TRACEBACK_SECONDS:
        return None
    ending = exited.last_lines[-_TRACEBACK_LINES - 2 :]
    is_last = "..." in ending or any(TRACEBACK in line for line in ending)
    return max(0, exited.time - exited.raised_at) if is_last else None


def node_failure(node: str, what: str) -> Failure:
    return Failure("node", f"node {node} {what}", node)


def setup_failure(node: str, failed: NodeFailed) -> Failure:
    hint = hint_for([failed.reason, *failed.last_lines])
    reason = f"node {node}: {failed.reason}"
    return Failure("setup", reason, node, last_lines=failed.last_lines, log=failed.log, hint=hint)


def gpu_fault_failure(node: str, gpu_faults: Mapping[str, str]) -> Failure:
    cards = listed((f"GPU {gpu} {fault}" for gpu, fault in gpu_faults.items()), 4)
    hint = f"Tell your admins, and keep off the node with --slurm_arg=--exclude={node}."
    return Failure("node", f"node {node} is unhealthy: {cards}", node, hint=hint)


def bad_node_failure(failure: Failure) -> Failure:
    """Blame the node for a task's hardware error."""
    reason = f"node {failure.node} has a faulty GPU: {error_line(failure)}"
    return replace(failure, kind="node", reason=reason, role=None, task=None, exit_code=None)


def agent_ended(how: str, *, had_joined: bool) -> str:
    return f"{'was lost' if had_joined else 'could not start'}: its agent ended ({how})"


def early_exit(settings: Settings, role: Role, *, is_ready: bool) -> str:
    """Say why a task's exit with code 0 is a failure."""
    if is_ready:
        return "exited with code 0, while the others still needed it"
    if role.stage is Stage.FIRST:
        when = "its port accepted a connection" if role.ready == "port" else "it was ready"
        return f"exited before {when}; a service must stay in the foreground"
    return "exited before it was ready" + ("" if role.ready else f" (--ready={settings.ready})")


def waiting_words(settings: Settings, service: Task) -> str:
    title, ready = task_title(settings, service), framework_of(settings).role_of(service).ready
    how = "listen" if ready == "port" else f"be ready ({ready})"
    return f"waiting for {title} to {how} at {service.address}"


def unready_failure(settings: Settings, late: Sequence[Task]) -> Failure:
    names, first = listed(f"{task_title(settings, task)} on {task.node}" for task in late), late[0]
    how, hint = f" (--ready={settings.ready})", "Check that --ready suits this trainer"
    if ready := framework_of(settings).role_of(first).ready:
        how, hint = "", "See its log"
    if ready == "port" or ready.startswith("http:"):
        hint = f"It must listen on {{psboot.port}}, and not only on loopback: check {first.address}"
    if first.own_role.stage is Stage.FIRST and ready != "port":
        how = f" (--service_ready={ready})"
    return Failure(
        "task",
        f"not ready within {settings.ready_timeout:g} s{how}: {names}",
        first.node,
        first.role,
        first.index,
        log=RunPaths(settings.run_dir).task_log(first.name),
        hint=f"{hint}, or raise --ready_timeout.",
    )


def absent_server_failure(settings: Settings, server: Task, waiter: str) -> Failure:
    what = (
        f"has not started its server: {waiter} has waited for it for {settings.ready_timeout:g} s"
    )
    failure = task_failure(settings, server, TaskExited(server.name, 0, None, 0), what)
    return replace(failure, hint="See in its log what it does instead, or raise --ready_timeout.")


def search_failure(settings: Settings, task: Task) -> Failure:
    reason = f"hung: {task.node} looked for a checkpoint for {settings.ready_timeout:g} s"
    return Failure("hang", reason, task.node, hint="Narrow --checkpoint, or raise --ready_timeout.")


def hang_failure(
    settings: Settings, task: Task, exited: TaskExited, what: str, limit: str
) -> Failure:
    stacks = RunPaths(settings.run_dir).stacks(task.name, exited.attempt)
    return replace(
        task_failure(settings, task, exited),
        kind="hang",
        reason=f"hung: {what}; the likely straggler is {task.name} on {task.node}",
        exit_code=None,
        hint=f"Its Python stacks are in {stacks}. If this was only slow, raise {limit}.",
    )


def breakpoint_failure(settings: Settings, task: Task) -> Failure:
    what = f"waited in breakpoint() for {settings.breakpoint_timeout:g} s, and nobody attached"
    failure = task_failure(settings, task, TaskExited(task.name, 0, None, 0), what)
    limit = "--hang_timeout" if settings.hang_timeout else "--ready_timeout"
    hint = f"Remove the breakpoint(), or run `psboot attach` sooner. {limit} sets the wait."
    return replace(failure, kind="hang", hint=hint)


def straggler(
    dumps: Sequence[TaskExited], steps: Mapping[str, int], last_active: Mapping[str, float]
) -> TaskExited:
    """Pick the task that the others were most likely waiting for."""
    alike = Counter(dump.main_frames for dump in dumps)

    def culprit_order(dump: TaskExited) -> tuple[float, ...]:
        waits = any(re.search(_WAITS_FOR_OTHERS, frame) for frame in dump.main_frames)
        return (
            not dump.was_frozen,
            dump.task not in last_active,  # A ps is always silent, with a stack unlike others.
            waits,
            steps.get(dump.task, -1),
            alike[dump.main_frames],
            last_active.get(dump.task, 0),
        )

    return min(dumps, key=culprit_order)
