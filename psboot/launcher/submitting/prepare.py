"""Checks a run and builds its request. Nothing is created here, so `--dry_run` stops after it."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from psboot.backends import registry
from psboot.backends.backend import Backend, Target
from psboot.launcher.checking.build_settings import has_same_trials, settings_from
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.checking.nested_launchers import check_nested_launcher
from psboot.launcher.checking.script_hints import read_script
from psboot.launcher.submitting.after import waiting_for_predecessors
from psboot.launcher.submitting.continuing import check_can_continue
from psboot.plan.command import task_command
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of, expected_reports, place_tasks, workers_by_node
from psboot.plan.request import Request
from psboot.plan.tasks import Context
from psboot.plan.trials import TrialSlot, grouped, too_few_worker_slots, trials_of, worker_slots_of
from psboot.protocol.events import Submitted
from psboot.runs.folder import RunFolder
from psboot.runs.provenance import describe_submission
from psboot.runs.record import RunRecord
from psboot.runs.results import time_of_earlier_result
from psboot.runs.snapshots.checks import check_copy
from psboot.runs.snapshots.paths import all_words, environment_for_copy, run_from_copy
from psboot.runs.snapshots.snapshot import Snapshot, has_snapshot
from psboot.spec.settings import Settings


class PreparedRun(Struct, frozen=True):
    """A run that has passed every check."""

    settings: Settings
    backend: Backend
    # The exact command that will be run, and its environment.
    request: Request
    env: Mapping[str, str]
    # The tasks that would start first, if the nodes are as expected.
    contexts: list[Context]
    notes: list[str]
    snapshot: Snapshot | None
    submitted: Submitted
    target: Target


def prepare(
    invocation: Invocation,
    backend_fields: tuple[tuple[str, object], ...] = (),
    code_from: RunRecord | None = None,
) -> PreparedRun:
    """Check a run, and decide what to request from the backend. Raises Refused.

    Under --snapshot, the code is that of the run `code_from`, if one is given.
    """
    settings = replace(settings_from(invocation), backend_fields=backend_fields)
    # These are as slow as the Slurm queries and independent of them, so they run in parallel.
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(
            describe_submission, settings, invocation.arguments, invocation.assignments, code_from
        )
        script = pool.submit(read_script, settings) if invocation.command else None
        earlier_run = check_can_continue(settings)
        if earlier_run and not earlier_run.original:  # A copy goes on as a run of its own.
            settings = replace(settings, first_id=earlier_run.settings.run_id)
        backend, target = registry.choose(waiting_for_predecessors(settings), invocation.own)
        snapshot, snapshot_warnings, environ = None, [], dict(os.environ)
        if settings.snapshot:
            earlier = earlier_run.settings if earlier_run and has_snapshot(earlier_run) else None
            earlier_root = earlier.snapshot_root if earlier else ""
            folder, words = RunFolder(settings.run_dir), all_words(target.settings)
            snapshot = Snapshot(folder, ".", earlier_root, code_from, words)
            adjusted = run_from_copy(snapshot, target.settings, earlier)
            environ = environment_for_copy(snapshot, target.settings, os.environ)
            snapshot_warnings = check_copy(snapshot, target.settings, adjusted, environ)
            target = replace(target, settings=adjusted)
        settings = replace(target.settings, **(script.result() if script else {}))
        settings = _following(invocation, settings, earlier_run.settings if earlier_run else None)
        contexts = _expected_contexts(target)
        launcher_warnings = check_nested_launcher(
            settings, invocation.arguments, _workers_by_node(target, contexts)
        )
        # Build each distinct command once, to check its placeholders and its size.
        for context in {framework_of(settings).role_of(c.task): c for c in contexts}.values():
            task_command(settings, context, os.environ)
        request = backend.request(target, settings.role_command("node"))
    return PreparedRun(
        settings,
        backend,
        request,
        {**backend.environment(environ), **request.variables},
        contexts,
        [*target.notes, *launcher_warnings, *snapshot_warnings, *_warnings(invocation, settings)],
        snapshot,
        replace(submitted.result(), site=target.site.name, goes_back_to=invocation.goes_back_to),
        replace(target, settings=settings),
    )


def _following(invocation: Invocation, settings: Settings, earlier: Settings | None) -> Settings:
    """Return the settings with what they take over from the folder's earlier submission."""
    if earlier and has_same_trials(invocation.own, settings, earlier):
        settings = replace(settings, given=earlier.given)  # The trials' keys are made from it.
    return replace(settings, earlier_result_time=time_of_earlier_result(settings, earlier))


def _expected_contexts(target: Target) -> list[Context]:
    """Return the contexts of the tasks that would start first, if the nodes are as requested."""
    settings = target.settings
    placed = place_tasks(settings, expected_reports(settings, target.gpus))
    gangs, lasting = [placed], []
    if settings.trial_count:
        lasting = [task for task in placed if task.own_role.lasts]
        worker_slots = worker_slots_of(settings, [task for task in placed if task not in lasting])
        slots, _ = grouped(settings, worker_slots)
        if not slots and not target.may_have_more_gpus:
            raise too_few_worker_slots(settings, worker_slots)
        # The nodes may turn out to have more GPUs than were asked for.
        slots = slots or [TrialSlot(tuple(worker_slots[:1]) * settings.workers_per_trial)]
        trials = zip(slots, trials_of(settings, {}), strict=False)
        gangs = [lasting, *(slot.tasks(settings, trial) for slot, trial in trials)]
    stage_dir = os.path.join(settings.stage_dir or "TEMP", "STAGE") if settings.stage else ""
    contexts = []
    for tasks in gangs:
        cluster = cluster_of(tasks if tasks is lasting else [*tasks, *lasting])
        gpus_by_node = workers_by_node(tasks)
        contexts += [
            Context(task, cluster, 0, gpus_by_node[task.node], stage_dir, "TEMP") for task in tasks
        ]
    return contexts


def _workers_by_node(target: Target, contexts: list[Context]) -> list[int]:
    """Return one gang's worker count on each node. Assume several if the GPU count is unknown."""
    settings, counts = target.settings, list(contexts[-1].cluster.nodes.values())
    is_gpu_count_unknown = target.is_gpu_count_unknown and not settings.trial_count
    may_be_more = (
        is_gpu_count_unknown and settings.gpus_per_worker and not settings.workers_per_node
    )
    return [max(count, 2) for count in counts] if may_be_more else counts


def _warnings(invocation: Invocation, settings: Settings) -> Iterator[str]:
    appends = settings.append_flags and framework_of(settings).takes_cluster_flags
    has_train_dir = any(word.partition("=")[0] == "--train_dir" for word in invocation.command)
    if appends and has_train_dir and settings.cluster_flags != "task_index":
        yield "psboot appends its own --train_dir, which overrules the one in the command"
    for name in ("max_requeues", "warn_before"):
        if invocation.own.on_command_line(name) and not settings.detach:
            yield f"--{name} has no effect without --detach"
    if settings.container and settings.preload:
        yield "--preload cannot reach into a container; going on without it"
