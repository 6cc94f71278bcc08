"""The launcher: check, write the run folder, submit."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from psboot.cli import preflight
from psboot.cli.backend import Target, choose_target
from psboot.cli.invocation import Invocation, read_invocation
from psboot.cli.settings_from_flags import settings_from
from psboot.control import credentials
from psboot.display.console import say, write
from psboot.errors import UsageError
from psboot.launch.foreground import STOP_SIGNALS, run_foreground
from psboot.launch.streams import Signals
from psboot.plan.command import task_command
from psboot.plan.settings import Settings
from psboot.runs import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.provenance import describe_submission
from psboot.runs.snapshot import Snapshot
from psboot.slurm.commands import SlurmError, call
from psboot.slurm.jobs import Job
from psboot.slurm.request import (
    Request,
    client_environment,
    role_command,
    sbatch_request,
    srun_request,
)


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
        submitted = pool.submit(describe_submission, settings.submission, arguments)
        preflight.check_can_continue(settings, resume=own["resume"])
        target = choose_target(settings, own)
        snapshot = Snapshot(folder) if own["snapshot"] else None
        if snapshot:
            target = replace(target, settings=snapshot.applied_to(target.settings))
        settings, contexts = target.settings, preflight.expected_contexts(target)
        task_command(settings, contexts[-1], os.environ)  # Placeholders and sizes are checked here.
        request = _request(target)
    for note in (*target.notes, *_warnings(invocation, settings)):
        say(note)
    if own["dry_run"]:
        from psboot.cli.dry_run import describe

        write("\n".join(describe(invocation, settings, request, contexts)) + "\n")
        return 0

    env: Mapping[str, str] = snapshot.environment(os.environ) if snapshot else os.environ
    if settings.backend == "slurm":
        env = client_environment(env, new_job=not settings.in_allocation)
    with _claimed(settings, resume=own["resume"]):
        if snapshot:
            snapshot.copy()
        signals = Signals(STOP_SIGNALS)  # From here on, a Ctrl-C must leave a true record.
        credentials.store(folder, settings.submission, key.result())
        folder.write_settings(settings)
        log = EventLog(folder)
        log.add(submitted.result())
        log.reserve_space()
        if settings.detach:
            return _detach(invocation, request, env, log)
    return run_foreground(settings, request.argv, env, signals)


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
def _claimed(settings: Settings, *, resume: bool) -> Iterator[None]:
    """Make the run folder ours. If the submission then fails, a new folder is removed again."""
    folder = RunFolder(settings.run_dir)
    is_new, is_ours = not os.path.lexists(folder.path), False
    try:
        folder.create()
        preflight.lock_run(settings, resume=resume)
        is_ours = True
        yield
    except BaseException as error:
        if is_new and is_ours:
            shutil.rmtree(folder.path, ignore_errors=True)
        if isinstance(error, OSError):
            raise UsageError(
                f"cannot write the run folder: {error}. Choose another --base_folder."
            ) from None
        raise


def _detach(invocation: Invocation, request: Request, env: Mapping[str, str], log: EventLog) -> int:
    try:
        job = Job.from_sbatch(call(request.argv, env, request.script, timeout=120))
    except SlurmError as error:
        reason = f"sbatch did not take the job: {error}"
        log.add(events.Ended("failed", events.Failure("setup", reason)))
        raise UsageError(reason) from None
    log.add(events.Queued(job.id, job.cluster))
    own = invocation.own
    run = [own["run_name"]]
    if own.on_command_line("base_folder"):
        run += ["--base_folder", own["base_folder"]]
    say(f"submitted job {job.id}; follow it with: psboot status {shlex.join(run)} --watch")
    write(f"{job.id}\n")
    return 0
