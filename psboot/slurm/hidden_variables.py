"""The variable that carries, past Slurm and to the tasks, those that Slurm must not see."""

import json
from collections.abc import Mapping

HIDDEN_VARIABLE = "PSBOOT_HIDDEN"


def with_hidden(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an agent's environment as its tasks should have it."""
    env = dict(environ)
    return dict(json.loads(env.pop(HIDDEN_VARIABLE, "{}"))) | env
