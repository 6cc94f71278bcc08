"""Reads what a project depends on, from its uv.lock, pyproject.toml or requirements.txt."""

import hashlib
import json
import os
import re
import sys
from typing import Any, NamedTuple

from psboot.base.digests import digest_of
from psboot.base.errors import Refused
from psboot.base.text import decoded

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Dependencies(NamedTuple):
    """What to install, from the files named in `sources`."""

    sources: list[str]
    # If there is a uv.lock, uv installs it, and these are not used.
    pip_arguments: list[str]
    # It changes only when something else would be installed.
    digest: str


def read_dependencies(root: str) -> Dependencies:
    """Return the dependencies of the project in `root`. Raises Refused."""
    if lock := digest_of(os.path.join(root, "uv.lock")):
        return Dependencies(["uv.lock"], [], lock)
    sources, arguments, facts = list[str](), list[str](), list[object]()
    tables = _pyproject(os.path.join(root, "pyproject.toml"))
    project, poetry = tables.get("project", {}), tables.get("tool", {}).get("poetry", {})
    if project or poetry:
        is_package = "build-system" in tables or "dependencies" in project.get("dynamic", ())
        arguments += ["--editable", "."] if is_package else project.get("dependencies", [])
        sources.append("pyproject.toml")
        facts.append([project.get("dependencies"), poetry.get("dependencies")])
    if os.path.isfile(requirements := os.path.join(root, "requirements.txt")):
        arguments += ["--requirement", "requirements.txt"]
        sources.append("requirements.txt")
        facts.append(_requirement_lines(requirements, ()))
    digest = hashlib.sha256(json.dumps([arguments, facts], default=str).encode()).hexdigest()
    return Dependencies(sources, arguments, digest)


def _pyproject(path: str) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(_text_of(path))) if os.path.isfile(path) else {}
    except tomllib.TOMLDecodeError as error:
        raise Refused(f"{path} is not valid TOML: {error}. Mend it.") from None


def _requirement_lines(path: str, open_files: tuple[str, ...]) -> list[Any]:
    """Return a file's lines without comments, and those of the files that it includes."""
    lines: list[Any] = []
    if os.path.isfile(path) and path not in open_files:
        for line in re.sub(r"(?m)(^|\s)#.*", "", _text_of(path)).splitlines():
            lines += line.split()
            if match := re.match(r"\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", line):
                included = os.path.normpath(os.path.join(os.path.dirname(path), match[1]))
                lines += _requirement_lines(included, (*open_files, path))
    return lines


def _text_of(path: str) -> str:
    with open(path, "rb") as file:
        return decoded(file.read())
