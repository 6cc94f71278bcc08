"""Sends control requests (restart, stacks, exec, attach) to the agents of a live run."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from psboot.backends.backend import ExecOptions
from psboot.backends.registry import backend_of
from psboot.base import codec
from psboot.base.errors import Refused, Unreachable
from psboot.launcher.control.tracking import TrackedRun
from psboot.protocol.control_requests import ControlRequest
from psboot.runs.view import Launch

_ANSWER_SECONDS = 60


def live_launch(run: TrackedRun) -> Launch:
    """Return the current launch. Raises Refused unless the run is this user's and has tasks."""
    view, name = run.view, run.folder.name
    run.folder.require_mine("restart or enter")
    if run.no_answer:
        raise Unreachable(f"{run.no_answer}. Try again later.")
    if not view.live:
        raise Refused(
            f"{name} has already ended ({view.state}). Its command, run again, continues it."
        )
    if run.doubt:
        raise Refused(f"{run.doubt}.")
    if not view.launch or view.launch.over or not (view.tasks or view.state == "running"):
        raise Refused(f"{name} has no tasks yet. Follow it with `psboot status --watch`.")
    if not all(node.scratch for node in view.launch.nodes.values()):
        raise Refused(f"{name} was started by an older psboot, which cannot do this.")
    return view.launch


def commands(
    run: TrackedRun, nodes: Sequence[str], request: ControlRequest, options: ExecOptions
) -> list[list[str]]:
    """Return the command lines that deliver `request` to the agents on `nodes`."""
    joined = live_launch(run).nodes
    program = [
        run.settings.python,
        "-m",
        "psboot",
        "--role",
        "visit",
        codec.encode(request).decode(),
    ]
    return [
        [*command.prefix, *program, *(f"{node}={joined[node].scratch}" for node in command.nodes)]
        for command in backend_of(run.settings).exec_on(run, nodes, options)
    ]


def environment(run: TrackedRun) -> Mapping[str, str]:
    return backend_of(run.settings).exec_environment(os.environ)


def ask(run: TrackedRun, nodes: Sequence[str], request: ControlRequest) -> tuple[str, str]:
    """Send `request` to the agents on `nodes`, and return their output and any error text."""
    pipe = subprocess.PIPE
    processes = [
        subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            env=environment(run),
            errors="replace",
        )
        for argv in commands(run, nodes, request, ExecOptions())
    ]
    output, problems = "", ""
    for process in processes:
        try:
            out, errors = process.communicate(timeout=_ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            out, errors = process.communicate()[0], f"no answer within {_ANSWER_SECONDS} s\n"
        output, problems = output + out, problems + (errors if process.returncode else "")
    return output, " ".join(problems.replace("psboot: ", "").split())
