"""Everything that comes before a submission. It creates nothing, so `--dry_run` ends here."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from psboot.backends import registry
from psboot.backends.backend import Backend, Target
from psboot.launcher.after import waiting_for_predecessor
from psboot.launcher.continuing import check_can_continue
from psboot.launcher.invocation import Invocation
from psboot.launcher.settings import settings_from
from psboot.plan.command import task_command
from psboot.plan.frameworks import framework_of
from psboot.plan.layout import cluster_of, expected_reports, node_slots, place_tasks, ranked_gpus
from psboot.plan.sweep import trials_of
from psboot.plan.tasks import Context
from psboot.protocol.events import Submitted
from psboot.runs.folder import RunFolder
from psboot.runs.provenance import describe_submission
from psboot.runs.snapshot import Snapshot
from psboot.slurm.request import Request, role_command
from psboot.spec.settings import Settings
from psboot.transport import credentials


class PreparedRun(Struct, frozen=True):
    """A run that has passed every check."""

    settings: Settings
    backend: Backend
    # The very command that will be run, and its environment.
    request: Request
    env: Mapping[str, str]
    # The tasks that would start first, if the nodes are as expected.
    contexts: list[Context]
    notes: list[str]
    snapshot: Snapshot | None
    key: bytes
    submitted: Submitted


def prepare(invocation: Invocation) -> PreparedRun:
    """Check a run, and settle what to ask for. Raises Refused."""
    settings = settings_from(invocation)
    # These take as long as the questions to Slurm, and need none of the answers.
    with ThreadPoolExecutor() as pool:
        key = pool.submit(credentials.generate)
        submitted = pool.submit(describe_submission, settings, invocation.arguments)
        check_can_continue(settings)
        backend, target = registry.choose(waiting_for_predecessor(settings), invocation.own)
        snapshot = Snapshot(RunFolder(settings.run_dir)) if settings.snapshot else None
        if snapshot:
            target = replace(target, settings=snapshot.applied_to(target.settings))
        settings, contexts = target.settings, _expected_contexts(target)
        task_command(settings, contexts[-1], os.environ)  # Placeholders and sizes are checked here.
        request = backend.request(target, role_command(settings, "node"))
    environ = snapshot.environment(os.environ) if snapshot else os.environ
    return PreparedRun(
        settings,
        backend,
        request,
        {**backend.environment(environ), **request.variables},
        contexts,
        [*target.notes, *_warnings(invocation, settings)],
        snapshot,
        key.result(),
        replace(submitted.result(), site=target.site.name),
    )


def _expected_contexts(target: Target) -> list[Context]:
    settings = target.settings
    slots = place_tasks(settings, expected_reports(settings, target.gpus))
    trials = [trial.at(slot) for slot, trial in zip(slots, trials_of(settings, {}), strict=False)]
    cluster = cluster_of(settings, [] if trials else slots)
    workers = [ranked_gpus(node_slots(settings, rank, own)) for rank, own in enumerate(target.gpus)]
    stage_dir = os.path.join(settings.stage_dir or "TEMP", "STAGE") if settings.stage else ""
    return [
        Context(task, cluster, 0, workers[task.node_rank], stage_dir, "TEMP")
        for task in trials or slots
    ]


def _warnings(invocation: Invocation, settings: Settings) -> Iterator[str]:
    appends = settings.append_flags and framework_of(settings).takes_cluster_flags
    if appends and any(word.partition("=")[0] == "--train_dir" for word in invocation.command):
        yield "psboot appends its own --train_dir, which overrules the one in the command"
    for name in ("max_requeues", "warn_before"):
        if invocation.own.on_command_line(name) and not settings.detach:
            yield f"--{name} has no effect without --detach"
