"""`--after`: making a job wait for other runs."""

import os

from msgspec.structs import replace

from psboot.backends.registry import backend_of
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute
from psboot.launcher.control.tracking import TrackedRun
from psboot.runs.folder import find_run
from psboot.spec.settings import Predecessor, Settings


def waiting_for_predecessors(settings: Settings) -> Settings:
    """Return settings whose job starts once all `--after` runs have succeeded. Raises Refused."""
    for name in settings.after:
        try:
            run = TrackedRun(find_run(absolute(settings.base_folder), name))
        except Refused as error:
            raise Refused(f"--after: {error} To wait for no run, give --after=''.") from None
        if os.path.realpath(run.folder.path) == os.path.realpath(settings.run_dir):
            raise Refused("--after names this very run. Give another run, or another --run_name.")
        if run.view.state != "succeeded":
            settings = _waiting_for(settings, run)
    return settings


def _waiting_for(settings: Settings, run: TrackedRun) -> Settings:
    name, other = run.folder.name, run.settings
    if not run.view.live:
        raise Refused(
            f"--after: {name} has already ended ({run.view.state}). Submit it again first."
        )
    if run.doubt:
        raise Refused(f"--after cannot wait for {name}: {run.doubt}.")
    # srun exits non-zero after losing a node, even if the run succeeds, and so does each job of a
    # chain but the last. Then wait for any ending, and let the event log decide.
    is_chain = other.max_jobs > 1 or any(each.is_chain for each in other.predecessors)
    exits_as_run_ends = not is_chain and (other.detach or not other.survives_node_loss)
    settings = backend_of(other).waiting_for(settings, run, needs_success=exits_as_run_ends)
    predecessor = Predecessor(run.folder.path, other.submission, not other.detach, is_chain)
    return replace(settings, predecessors=(*settings.predecessors, predecessor))
