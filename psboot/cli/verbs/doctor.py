"""`psboot doctor`: checks this machine, the Slurm site and, with --num_nodes, the nodes."""

import sys
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from psboot.backends import registry
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, through_user_links
from psboot.base.text import counted, printable
from psboot.cli.verbs.verb import Verb
from psboot.doctor.findings import Finding
from psboot.doctor.machine_checks import check_machine
from psboot.doctor.node_checks import check_cluster
from psboot.doctor.site_checks import check_site, flag_file_lines
from psboot.spec.arguments import Given
from psboot.spec.options import options_of
from psboot.spec.run_options import Options, Resources
from psboot.spec.settings import Settings
from psboot.spec.value_types import as_settings

_JOB_MINUTES = "5"


def _doctor(given: Given) -> int:
    failures = 0
    for finding in _findings(given):
        print(printable(finding.line()), flush=True)
        failures += finding.level == "FAIL"
    if failures:
        print(f"{counted(failures, 'check')} failed.")
    else:
        more = (
            "" if given.on_command_line("num_nodes") else " Add --num_nodes N to check nodes too."
        )
        print(f"All checks passed.{more}")
    return 1 if failures else 0


def _findings(given: Given) -> Iterator[Finding]:
    base_folder = absolute(given["base_folder"])
    machine_findings = list(check_machine(base_folder))
    yield from machine_findings
    values: dict[str, Any] = {
        **as_settings(given.values),
        "max_nodes": None,
        "framework": "plain",
        "num_ps": 0,
        "python": through_user_links(sys.executable),
    }
    try:
        backend, target = registry.choose(Settings("psboot-doctor", base_folder, **values), given)
        yield Finding("ok", "backend", "; ".join(target.notes))
        yield from check_site(target)
        if given.on_command_line("num_nodes") and all(
            finding.level != "FAIL" for finding in machine_findings
        ):
            if not given.on_command_line("time") and target.settings.has_own_job:
                short = replace(target.settings, time=_JOB_MINUTES, min_time=None)
                target = replace(target, settings=short)
            yield from check_cluster(backend, target, base_folder)
        if lines := flag_file_lines(target):
            yield Finding("ok", "flag file", "for ~/.config/psboot/flags:", "\n      ".join(lines))
    except Refused as error:
        yield Finding("FAIL", "backend", str(error))
    except OSError as error:
        yield Finding("FAIL", "base folder", str(error), "Choose another --base_folder.")


VERB = Verb(
    "doctor",
    "Check this machine, and with --num_nodes each node of a short job.",
    _doctor,
    {
        name: options_of(Options)[name]
        for name in ("backend", *options_of(Resources), "host_suffix", "control_ports")
    },
    takes_run=False,
    only_reads=False,
)
