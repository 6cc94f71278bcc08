"""The command with which a backend starts a run's agents."""

from msgspec import Struct


class Request(Struct, frozen=True):
    """The command that a backend runs. With a `script`, it reads that from stdin."""

    argv: tuple[str, ...]
    script: str = ""
    # What the agents get on top of the environment.
    variables: dict[str, str] = {}
    # What running it does, for `--dry_run`.
    effect: str = "submit"
