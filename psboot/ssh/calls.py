"""Makes a call of the Python API on the cluster, with one login."""

import contextlib
import enum
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from psboot.base.errors import Refused, Unreachable
from psboot.spec.flag_files import SSH_FLAGS
from psboot.ssh.connection import Connection
from psboot.ssh.messages import Terminal
from psboot.ssh.session import Session
from psboot.ssh.target import Target

# The errors that a call may raise, by name.
ERRORS = {error.__name__: error for error in (Refused, Unreachable, TimeoutError)}
_SUBMITTING = ("submit", "resume")


def call_on_cluster(target: Target, name: str, *arguments: Any) -> Any:
    """Return the JSON for what a function of `api_calls` returns there, or raise what it raises."""
    values, words = _plain(arguments), []
    takes_keywords = name in (*_SUBMITTING, "dry_run")
    if takes_keywords:
        values[0] = {key: value for key, value in values[0].items() if key not in SSH_FLAGS}
        words = _words_about_files(*values)
    session = Session(target, words, sends_code=takes_keywords, submits=name in _SUBMITTING)
    if session.project and isinstance(values[1], list):
        values[1] = [session.project.for_cluster(w) if isinstance(w, str) else w for w in values[1]]
    session.request.call.extend([name, *values])
    answers: list[tuple[str, Any]] = []
    session.handlers["log"] = lambda level, text: logging.getLogger("psboot").log(level, "%s", text)
    session.handlers["answer"] = lambda error, value: answers.append((error, value))
    with contextlib.closing(Connection(target, Terminal(), Connection.end_input)) as connection:
        status = session.run(connection)
    if not answers:
        raise Unreachable(f"psboot on {target.host} exited with {status}, and gave no answer.")
    if error := answers[0][0]:
        raise ERRORS.get(error, Refused)(answers[0][1])
    return answers[0][1]


def _words_about_files(
    keywords: Mapping[str, Any], command: Any, path: str = "", *_: Any
) -> list[str]:
    """Return the flags that say where runs and flag files are, and the command's words."""
    files = keywords.get("flagfile") or []
    words = [f"--flagfile={file}" for file in (files if isinstance(files, list) else [files])]
    if base_folder := os.path.dirname(path) or keywords.get("base_folder"):
        words.append(f"--base_folder={base_folder}")
    return [*words, "--", *map(str, command if isinstance(command, list) else ())]


def _plain(value: Any) -> Any:
    """Return a keyword's value as JSON can hold it, and so that it makes the same flag."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if getattr(value, "ndim", None) == 0:  # It is a number of NumPy's.
        return float(str(value)) if isinstance(value.item(), float) else _plain(value.item())
    return list(map(_plain, value)) if isinstance(value, Iterable) else str(value)
