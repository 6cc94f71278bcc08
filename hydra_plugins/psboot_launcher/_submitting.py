"""Submits one batch of Hydra jobs as a psboot sweep, and shows it unless it is detached.

Hydra imports every plugin in every app, but not a module whose name begins with an underscore.
"""

import contextlib
import shlex
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence

from psboot.api import target_of
from psboot.base.errors import Refused, Unreachable
from psboot.display.console import say, write
from psboot.display.dry_run import describe
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.checking.keywords import read_keywords
from psboot.launcher.submitting.admission import with_smaller_retry
from psboot.launcher.submitting.background_supervisor import submit_in_background
from psboot.launcher.submitting.prepare import PreparedRun, prepare
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.spec.flag_files import flag_name, with_defaults

_SET_BY_HYDRA = {
    "run_name": "each batch gets a new name, which begins with hydra.job.name",
    "sweep": "Hydra's overrides choose the trials",
    "sweep_file": "Hydra's overrides choose the trials",
}


@contextlib.contextmanager
def errors_as_exit() -> Iterator[None]:
    """Report an error as the `psboot` command does, where Hydra would print a traceback."""
    try:
        yield
    except (Refused, Unreachable) as error:
        say(str(error), descriptor=2)
        sys.exit(1 if isinstance(error, Unreachable) else 2)


@contextlib.contextmanager
def read_batch(
    name: str,
    jobs: range,
    keywords: Mapping[str, object],
    flags: Sequence[str],
    command: Sequence[str],
) -> Iterator[Invocation]:
    """Yield the invocation of the batch's sweep. Raises Refused for a flag it cannot obey."""
    if "--" in flags:
        raise Refused("hydra.launcher.flags cannot hold `--`: the command is the Hydra app's.")
    if target := target_of(keywords, flags):
        raise Refused(
            f"the Hydra launcher cannot work on {target.host} over ssh. Run the app on the login "
            "node, or set hydra.launcher.ssh='' for this machine."
        )
    own = {"run_name": name, "sweep": f"job={','.join(map(str, jobs))}"}
    with read_keywords(own | dict(keywords), command, flags) as invocation:
        for use in invocation.assignments:
            if use.is_ours and use.name in _SET_BY_HYDRA and use.value != own.get(use.name, ""):
                raise use.word.error(
                    f"--{use.name} cannot go with the Hydra launcher: {_SET_BY_HYDRA[use.name]}. "
                    "Leave it out."
                )
        yield invocation


def prepare_and_show(invocation: Invocation, first_batch: str) -> PreparedRun:
    """Check a batch's run. Under --snapshot, it gets the code of the `first_batch`'s run folder."""
    code_from = None
    if first_batch and invocation.own["snapshot"]:
        code_from = RunRecord(RunFolder(first_batch))
        code_from.read()
    prepared = prepare(invocation, code_from=code_from)
    has_default = any(flag_name(word.text) == "detach" for word in with_defaults([]))
    if has_default and not prepared.settings.detach:
        say("a default --detach does not apply to Hydra; set hydra.launcher.detach=true for that")
    for note in prepared.notes:
        say(note)
    if prepared.settings.dry_run:
        write("\n".join(describe(invocation, prepared)) + "\n")
    return prepared


def submit_and_show(invocation: Invocation, prepared: PreparedRun) -> None:
    """Submit the sweep, and wait for one that is attached. Exits if that is cancelled."""
    settings = prepared.settings
    supervisor = with_smaller_retry(
        invocation, prepared, lambda run: submit_in_background(run, say, shows_run=True), say
    )
    if supervisor is None:
        run = RunRecord(RunFolder(settings.run_dir))
        run.read()
        job = f"job {run.view.job.job_id}" if run.view.job else "the job"
        where = ["--base_folder", settings.base_folder] if "base_folder" in settings.asked else []
        words = shlex.join([settings.run_name, *where])
        say(f"submitted {job} and detached; follow it with: psboot status {words} --watch")
        return
    while supervisor.returncode is None:
        try:
            supervisor.wait()
        except KeyboardInterrupt:
            supervisor.send_signal(signal.SIGINT)  # The supervisor stops the jobs cleanly.
    if supervisor.returncode not in (0, 1):
        sys.exit(supervisor.returncode)
