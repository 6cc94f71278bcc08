"""What the laptop tells the login node. Each travels as a JSON list."""

from typing import Any, NamedTuple


class Terminal(NamedTuple):
    """The laptop's standard streams, which the command gets a likeness of."""

    # Its rows and columns, if stdout is a terminal.
    size: tuple[int, int] | None = None
    # The command has the keyboard, as a shell does.
    is_interactive: bool = False
    # Stdout and stderr are one file, so their order matters.
    is_merged: bool = False
    # TERM and NO_COLOR, which are all of the laptop's variables that leave it.
    variables: dict[str, str] = {}  # noqa: RUF012 - it is never changed


class Code(NamedTuple):
    """The laptop's project, without the content of its files."""

    # Each file's digest, and whether git tracks it.
    files: dict[str, tuple[str, bool]]
    version: tuple[str | None, bool | None, str]
    # A digest of what `psboot install` would install.
    dependencies: str
    token: str
    # The token has been sent before, and no answer came.
    is_repeat: bool


class Request(NamedTuple):
    """One command, or one call of the Python API."""

    # For a call, only those of its keywords that say where runs and files are.
    arguments: list[str]
    # The name of a function of `api_calls` and its arguments, or for `install` the dependencies.
    call: list[Any]
    host: str
    # The working folder, from the top of the project.
    work_name: str
    default_flags: list[tuple[str, str, int]]
    flag_files: dict[str, list[tuple[str, str, int]]]
    typed_flags: list[str]
    # A `Code` follows.
    has_code: bool
