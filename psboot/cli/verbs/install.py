"""`psboot install`. With --ssh it never gets here, since the cluster may have no psboot yet."""

from psboot.base.errors import Refused
from psboot.cli.verbs.verb import Verb
from psboot.spec.arguments import Given


def _install(_given: Given) -> int:
    raise Refused("install sets up a cluster from a laptop. Name it, with --ssh=HOST:FOLDER.")


VERB = Verb(
    "install",
    "With --ssh: make or update FOLDER/.venv, with the project's dependencies and psboot.",
    _install,
    takes_run=False,
    only_reads=False,
)
