"""`psboot [flags] [-- COMMAND]`: submits a run and follows it, unless it is detached."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import BinaryIO

from psboot.base.signals import FOREGROUND_SIGNALS
from psboot.cli.names import VERBS, load_absl_flags
from psboot.display.console import say, write
from psboot.launcher.checking.invocation import Invocation, read_invocation
from psboot.launcher.submitting.admission import raise_if_given_up, with_smaller_retry
from psboot.launcher.submitting.prepare import PreparedRun, prepare
from psboot.launcher.submitting.submit import submit
from psboot.launcher.supervising.streams import Signals
from psboot.protocol.events import Process
from psboot.runs.record import RunRecord
from psboot.spec.settings import Settings


def launch(arguments: Sequence[str]) -> int:
    return launch_invocation(read_invocation(arguments, load_absl_flags, VERBS))


def launch_invocation(
    invocation: Invocation, code_from: RunRecord | None = None, notes: Sequence[str] = ()
) -> int:
    prepared = prepare(invocation, code_from=code_from)
    show_note = _note_printer(prepared.settings)
    for note in (*notes, *prepared.notes):
        show_note(note)
    if prepared.settings.dry_run:
        from psboot.display.dry_run import describe

        write("\n".join(describe(invocation, prepared)) + "\n")
        return 0
    return with_smaller_retry(invocation, prepared, lambda run: _start(run, show_note), show_note)


def _start(prepared: PreparedRun, show_note: Callable[[str], object]) -> int:
    settings, signals = prepared.settings, Signals()

    def become_supervisor(_lock: BinaryIO) -> Process:
        # From here on, a Ctrl-C must be recorded in the event log.
        signals.catch(FOREGROUND_SIGNALS)
        return Process.current()

    log_offset = 0
    if settings.is_followed:
        from psboot.cli.following import chief_log

        with contextlib.suppress(OSError):
            log_offset = os.path.getsize(chief_log(settings))
    submission = submit(prepared, show_note, become_supervisor)
    if not settings.detach:
        agents = prepared.backend.start(settings, prepared.request.argv, prepared.env)
        from psboot.cli.supervising import show_until_end  # Imported while the agents start.

        folder, lock = submission.folder, submission.lock
        return show_until_end(settings, folder, lock, agents, signals, check=raise_if_given_up)
    submission.lock.close()
    return show_detached(settings, submission.job_id or "", signals, log_offset)


def show_detached(settings: Settings, job: str, signals: Signals, log_offset: int = 0) -> int:
    """Print the job of a run that is in the queue, or follow the run. Returns the exit status."""
    if settings.is_followed:
        from psboot.cli.following import follow

        say(f"submitted job {job}")
        signals.catch(FOREGROUND_SIGNALS)
        return follow(settings, log_offset, signals)
    hint = f"{settings.verb_command('status')} --watch"
    say(f"submitted job {job}; follow it with: {hint}", descriptor=2)
    write(f"{job}\n")
    return 0


def _note_printer(settings: Settings) -> Callable[[str], None]:
    # Scripts read the job id from stdout, so all other output goes to stderr.
    is_quiet = settings.detach and not (settings.dry_run or settings.is_followed)
    return functools.partial(say, descriptor=2 if is_quiet else 1)
