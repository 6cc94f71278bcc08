"""The launcher: check, write the run folder, submit."""

import contextlib
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from psboot.backends.agent_processes import Agents
from psboot.base.errors import UsageError
from psboot.cli.backend import Target, choose_target
from psboot.cli.invocation import Invocation, read_invocation
from psboot.display.console import say, write
from psboot.launcher import preflight
from psboot.launcher.foreground import SIGNALS, run_foreground
from psboot.launcher.run import Run, RunLock
from psboot.launcher.settings import settings_from
from psboot.launcher.streams import Signals
from psboot.plan.command import task_command
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.provenance import describe_submission
from psboot.runs.snapshot import Snapshot
from psboot.runs.snapshot_copy import CodeFolder
from psboot.slurm import site
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.jobs import Claim, Job
from psboot.slurm.request import (
    Request,
    client_environment,
    role_command,
    sbatch_request,
    srun_request,
)
from psboot.spec.settings import Settings
from psboot.transport import credentials

# A controller that is slow to answer sbatch may still be working on the request.
_SEARCH_SECONDS = 10


def launch(arguments: Sequence[str]) -> int:
    invocation = read_invocation(arguments)
    own = invocation.own
    if own["role"] == "node":
        raise UsageError("--role node is what the launcher starts inside a job. Leave --role out.")
    settings = settings_from(invocation)
    folder = RunFolder(settings.run_dir)
    # These take as long as the questions to Slurm, and need none of the answers.
    with ThreadPoolExecutor() as pool:
        key = pool.submit(credentials.generate)
        submitted = pool.submit(describe_submission, settings, arguments)
        preflight.check_can_continue(settings, resume=own["resume"])
        target = choose_target(settings, own)
        home = pool.submit(_cluster_name, target.settings)
        snapshot = Snapshot(folder) if own["snapshot"] else None
        if snapshot:
            target = replace(target, settings=snapshot.applied_to(target.settings))
        settings, contexts = target.settings, preflight.expected_contexts(target)
        task_command(settings, contexts[-1], os.environ)  # Placeholders and sizes are checked here.
        request = _request(target)
    for note in (*target.notes, *_warnings(invocation, settings)):
        say(note)
    if own["dry_run"]:
        from psboot.display.dry_run import describe

        write("\n".join(describe(invocation, settings, request, contexts)) + "\n")
        return 0

    env: Mapping[str, str] = snapshot.environment(os.environ) if snapshot else os.environ
    if settings.backend == "slurm":
        env = client_environment(env, new_job=not settings.in_allocation)
    with _claimed(settings, resume=own["resume"]) as (lock, past):
        for note in _prepare_work_dir(settings, snapshot, past):
            say(note)
        signals = Signals(SIGNALS)  # From here on, a Ctrl-C must leave a true record.
        folder = folder.pinned()
        folder.write_settings(settings)
        credentials.store(folder, settings.submission, key.result())
        log = EventLog(folder, settings.submission)
        log.add(replace(submitted.result(), site=home.result()))
        log.reserve_space()
        if settings.detach:
            return _detach(invocation, settings, request, env, log)
    return run_foreground(settings, folder, Agents(settings, request.argv, env), signals, lock)


def _cluster_name(settings: Settings) -> str:
    with contextlib.suppress(SlurmError):
        return site.cluster_name() if settings.backend == "slurm" else ""
    return ""


def _prepare_work_dir(settings: Settings, snapshot: Snapshot | None, past: Run | None) -> list[str]:
    notes, copied_at = [], 0.0
    if past and (submitted := past.view.submitted):
        was_snapshot = past.settings.work_dir != submitted.work_dir
        copied_at = past.view.submitted_at if was_snapshot else 0
        if was_snapshot != bool(snapshot):
            notes.append(
                f"the run last worked in {past.settings.work_dir}, and now in {settings.work_dir}: "
                "files that it saved under its working folder stay where they are"
            )
    return notes + (snapshot.copy(copied_at) if snapshot else [])


def _request(target: Target) -> Request:
    settings = target.settings
    agent = role_command(settings, "node")
    if settings.backend == "local":
        return Request(tuple(agent))
    if settings.detach:
        return preflight.granted_request(target, lambda wanted: sbatch_request(settings, wanted))
    return preflight.granted_request(target, lambda wanted: srun_request(settings, wanted, agent))


def _warnings(invocation: Invocation, settings: Settings) -> Iterator[str]:
    appends = settings.append_flags and settings.framework == "tf_ps" and not settings.sweep
    if appends and any(word.partition("=")[0] == "--train_dir" for word in invocation.command):
        yield "psboot appends its own --train_dir, which overrules the one in the command"
    for name in ("max_requeues", "warn_before"):
        if invocation.own.on_command_line(name) and not settings.detach:
            yield f"--{name} has no effect without --detach"


@contextlib.contextmanager
def _claimed(settings: Settings, *, resume: bool) -> Iterator[tuple[RunLock, Run | None]]:
    """Make the run folder ours. If the submission is then refused, a new folder is removed."""
    folder = RunFolder(settings.run_dir)
    is_new, is_ours = not os.path.lexists(folder.path), False
    try:
        folder.create()
        lock = RunLock(folder)
        if not lock.is_held:
            raise preflight.still_live(settings)  # noqa: TRY301
        # Another launcher may have come and gone since the first look.
        is_ours = is_new and not folder.exists()
        yield lock, preflight.check_can_continue(settings, resume=resume)
    except BaseException as error:
        if is_ours:
            _remove_own_files(folder)
        if isinstance(error, OSError):
            raise UsageError(
                f"cannot write the run folder: {error}. Choose another --base_folder."
            ) from None
        raise


def _remove_own_files(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        CodeFolder(folder).update({}, {})
    own = (folder.settings, folder.events, folder.credentials, folder.snapshot_list, folder.lock)
    for path in own:
        with contextlib.suppress(OSError):
            os.unlink(path)
    for path in (folder.train, folder.logs, folder.gpu, folder.meta, folder.code, folder.path):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _submit(settings: Settings, request: Request, env: Mapping[str, str]) -> Job | None:
    """Return the job, or None if Slurm may have it but cannot say. Raises SlurmError."""
    try:
        return Job.from_sbatch(call(request.argv, env, request.script, timeout=120))
    except SlurmError as failure:
        claim = Claim(settings.submission, settings.run_name, os.geteuid())
        deadline = time.monotonic() + _SEARCH_SECONDS * failure.unanswered
        while True:
            try:
                if job := Job.find(claim):
                    return job
                is_known = True
            except SlurmError:
                is_known = not failure.unanswered
            if time.monotonic() >= deadline:
                break
            time.sleep(1)
        if is_known:
            raise
        return None


def _detach(
    invocation: Invocation,
    settings: Settings,
    request: Request,
    env: Mapping[str, str],
    log: EventLog,
) -> int:
    try:
        job = _submit(settings, request, env)
    except SlurmError as error:
        reason = f"sbatch did not take the job: {error}"
        log.add(events.Ended("failed", events.Failure("setup", reason)))
        raise UsageError(reason) from None
    if job is None:
        say(
            "Slurm stopped answering, and may have taken the job all the same. Once it is back, "
            "`psboot status` and `psboot cancel` will find it."
        )
        return 1
    with contextlib.suppress(OSError):  # The job is found by its comment too.
        log.add(events.Queued(job.id, job.cluster))
    own = invocation.own
    run = [own["run_name"]]
    if own.on_command_line("base_folder"):
        run += ["--base_folder", own["base_folder"]]
    say(f"submitted job {job.id}; follow it with: psboot status {shlex.join(run)} --watch")
    write(f"{job.id}\n")
    return 0
