"""Checks an Executor's keywords, and turns them into the invocation of its run."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from psboot.api import target_of
from psboot.base.errors import Refused, suggestion
from psboot.base.linked_paths import through_user_links
from psboot.executor.callers_script import find_script
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.checking.keywords import read_keywords
from psboot.spec.arguments import Given
from psboot.spec.flag_files import split_command
from psboot.spec.options import options_of
from psboot.spec.run_options import Options, Resources

KEYWORDS = (
    *("run_name", "base_folder", "backend", "snapshot", "flagfile", "ssh", "ssh_python"),
    *options_of(Resources),
    *("workers_per_node", "gpus_per_worker", "jobs_per_gpu", "sidecar"),
    *("service", "service_gpus", "service_ready"),
    *("host_suffix", "control_ports", "ready_timeout", "gpu_log_interval"),
    *("setup", "env", "spare_nodes", "min_nodes", "grace", "node_timeout", "on_end"),
    *("preload", "bind", "jemalloc", "stage", "stage_dir"),
)
_REASONS = {
    "it ends with your program; use psboot.submit for a run that goes on": (
        *("detach", "after", "max_jobs", "max_requeues", "warn_before", "unattended"),
    ),
    "give it functions with submit() or map()": ("command", "sweep", "sweep_file"),
    "a crash costs one call, and you can submit that again": (
        *("max_restarts", "max_worker_restarts", "hold"),
    ),
    "its workers run this program's Python": ("container", "container_mount"),
    "a worker that waits for calls is silent": ("hang_timeout",),
    "it has one worker for each GPU; see num_nodes and workers_per_node": ("max_workers",),
}


@contextlib.contextmanager
def read_executor_keywords(keywords: Mapping[str, object]) -> Iterator[Invocation]:
    """Yield the invocation of an Executor's run. Raises Refused."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    for name in keywords:
        _check_name(name)
    if target := target_of(keywords):
        raise Refused(
            f"an Executor cannot work on {target.host} over ssh: its calls need a program on the "
            "cluster, and a closed lid would end them. Submit this program with `psboot -- python "
            'SCRIPT`, or give ssh="" to run it on this machine.'
        )
    worker = [through_user_links(sys.executable), "-m", "psboot", "--role", "worker"]
    with read_keywords(keywords, worker) as invocation:
        for use in invocation.assignments:
            if not use.word.is_default:  # It may come from a flagfile.
                _check_name(use.name)
        # A default for other kinds of run, such as --detach in ./psboot.flags, does not apply.
        uses = [use for use in invocation.assignments if use.is_ours and use.name in KEYWORDS]
        given = Given(options_of(Options), uses)
        given.values["min_nodes"] = given["min_nodes"] or 1
        script = find_script()
        flags, _ = split_command(invocation.arguments)
        yield replace(
            invocation,
            # `status` and `list` show the calling program as the run's command.
            arguments=(*flags, "--", *sys.orig_argv),
            own=given,
            trainer=[],
            assignments=uses,
            is_executor=True,
            callers_script=("script" if os.path.isabs(script) else "-m", script)
            if script
            else ("-c", ""),
        )


def _check_name(name: str) -> None:
    if name in KEYWORDS:
        return
    reason = next((reason for reason, names in _REASONS.items() if name in names), "")
    if not reason and name in options_of(Options):
        reason = "it is for a run of a command"
    advice = f": {reason}." if reason else f".{suggestion(name, KEYWORDS)}"
    raise Refused(f"an Executor does not take {name}{advice}")
