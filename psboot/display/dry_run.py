"""Formats the output of `--dry_run`: the settings, commands and variables that a run would use."""

import os
import shlex

from psboot.base.text import counted
from psboot.display.tables import table
from psboot.launcher.checking.invocation import Invocation
from psboot.launcher.submitting.prepare import PreparedRun
from psboot.plan.command import task_command

_MAX_TASKS = 64


def describe(invocation: Invocation, prepared: PreparedRun) -> list[str]:
    settings, request, contexts = prepared.settings, prepared.request, prepared.contexts
    assignments = [*invocation.own.assignments.values(), *invocation.trainer]
    rows = dict.fromkeys(
        (f"  {shlex.quote(a.argument)}", f"from {a.word.source}") for a in assignments
    )
    lines = ["Settings (all others are psboot's defaults):", *table(list(rows))]
    lines += ["", f"Run folder: {settings.run_dir}", ""]
    lines.append(f"Would {request.effect}:")
    lines += [f"  {shlex.join(request.argv)}", *(f"    {s}" for s in request.script.splitlines())]
    if settings.setup:
        lines += ["", "Would run on each node, in bash:", *(f"  {line}" for line in settings.setup)]
    trials = settings.trial_count
    what = f"{counted(trials, 'trial')}, first" if trials else "these tasks"
    lines += ["", f"Would run {what} (the nodes will report their names, GPUs and free ports):"]
    for context in contexts[:_MAX_TASKS]:
        task, command = context.task, task_command(settings, context, os.environ)
        gpus = f"GPU {','.join(task.gpus)}" if task.gpus else "no GPU"
        lines += [f"  {task.name} on {task.node}, {gpus}", f"    {shlex.join(command.argv)}"]
    if len(contexts) > _MAX_TASKS:
        lines.append(f"  and {len(contexts) - _MAX_TASKS:,} more")
    variables = task_command(settings, contexts[-1], os.environ).variables
    lines += ["", f"Variables of {contexts[-1].task.name}:"]
    return lines + [f"  {name}={shlex.quote(value)}" for name, value in variables.items()]
