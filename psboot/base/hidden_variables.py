"""Restores, for the tasks, the variables that were hidden from Slurm in PSBOOT_HIDDEN."""

import json
from collections.abc import Mapping

HIDDEN_VARIABLE = "PSBOOT_HIDDEN"


def with_hidden(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an agent's environment with the hidden variables unpacked."""
    env = dict(environ)
    return dict(json.loads(env.pop(HIDDEN_VARIABLE, "{}"))) | env
