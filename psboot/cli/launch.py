"""`psboot [flags] [-- COMMAND]`: submits a run and follows it, unless it is detached."""

import functools
import shlex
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
from psboot.spec.arguments import Given


def launch(arguments: Sequence[str]) -> int:
    return launch_invocation(read_invocation(arguments, load_absl_flags, VERBS))


def launch_invocation(
    invocation: Invocation, code_from: RunRecord | None = None, notes: Sequence[str] = ()
) -> int:
    options = invocation.own
    # Scripts read the job id from stdout, so all other output goes to stderr.
    is_quiet = options["detach"] and not options["dry_run"]
    show_note = functools.partial(say, descriptor=2 if is_quiet else 1)
    prepared = prepare(invocation, code_from=code_from)
    for note in (*notes, *prepared.notes):
        show_note(note)
    if prepared.settings.dry_run:
        from psboot.display.dry_run import describe

        write("\n".join(describe(invocation, prepared)) + "\n")
        return 0
    return with_smaller_retry(
        invocation, prepared, lambda run: _start(run, options, show_note), show_note
    )


def _start(prepared: PreparedRun, options: Given, show_note: Callable[[str], object]) -> int:
    settings, signals = prepared.settings, Signals()

    def become_supervisor(_lock: BinaryIO) -> Process:
        # From here on, a Ctrl-C must be recorded in the event log.
        signals.catch(FOREGROUND_SIGNALS)
        return Process.current()

    submission = submit(prepared, show_note, become_supervisor)
    if not settings.detach:
        agents = prepared.backend.start(settings, prepared.request.argv, prepared.env)
        from psboot.cli.supervising import show_until_end  # Imported while the agents start.

        folder, lock = submission.folder, submission.lock
        return show_until_end(settings, folder, lock, agents, signals, check=raise_if_given_up)
    submission.lock.close()
    run = [settings.run_name]
    if options.on_command_line("base_folder"):
        run += ["--base_folder", settings.base_folder]
    show_note(
        f"submitted job {submission.job_id}; follow it with: psboot status {shlex.join(run)} --watch"
    )
    write(f"{submission.job_id}\n")
    return 0
