"""Estimates how many folders above its tree a project's code reaches, as with `../data`.

An estimate that is too high costs only a few links, so any path that may lead out counts.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

_MAX_FILE_BYTES = 1024 * 1024
_DOCUMENTS = (".md", ".rst", ".html", ".ipynb", ".tex", ".svg", ".js", ".css")
_STEP_UP = r"""(?<![.\w])\.\.(?=[/"'])|(?<=/)\.\.(?![.\w])|(?<=cd )\.\.|(?:os\.(?:path\.)?)pardir"""
_STEPS_UP = re.compile(rf"""(?:(?:{_STEP_UP})[/"', ]*)+""")
_PARENT = re.compile(r"\.parent\b|\bdirname\b|\.parents\[([0-9]+)\]")


def levels_reached(
    root: str, work_name: str, files: Mapping[str, str], shell_lines: Iterable[str]
) -> int:
    """Return the levels above `root`. `files` maps each name in the tree to a path to read."""
    texts = [(os.path.dirname(name), text_of(path)) for name, path in files.items()]
    texts += [(work_name, line) for line in shell_lines]
    neighbours = set[str]()
    with contextlib.suppress(OSError):
        neighbours = set(os.listdir(os.path.dirname(root))) - set(os.listdir(root))
    levels = [0]
    for folder, text in texts:
        depth, work_depth = _depth(folder), _depth(work_name)
        if ".." in text or "pardir" in text:
            steps = (path.count("..") + path.count("pardir") for path in _STEPS_UP.findall(text))
            levels.append(max(steps, default=0) - min(depth, work_depth))
        if ".parent" in text or "dirname" in text:
            lines = text.splitlines()
            levels += (_levels_by_parents(line, depth, work_depth, neighbours) for line in lines)
    return min(max(levels), _depth(root))


def _levels_by_parents(line: str, depth: int, work_depth: int, neighbours: set[str]) -> int:
    """Return the levels that a line reaches through `.parent`, `.parents[N]` or `dirname`."""
    steps = sum(int(index or 0) + 1 for index in _PARENT.findall(line))
    if not steps:
        return 0
    if re.search(r"__file__|\$0|BASH_SOURCE", line):
        return steps - 1 - depth
    if re.search(r"(?i)[cp]wd\b", line):
        return steps - work_depth
    # The line starts from a variable, so only a neighbour's name in it can tell.
    return int(not neighbours.isdisjoint(re.findall(r"""["'/]([^"'/]+)""", line)))


def _depth(folder: str) -> int:
    return sum(part not in ("", ".") for part in folder.split("/"))


def text_of(path: str) -> str:
    """Return the text of a file that may hold paths, or "" for data, binaries and documents."""
    with contextlib.suppress(OSError):
        if not path.endswith(_DOCUMENTS) and os.path.getsize(path) <= _MAX_FILE_BYTES:
            with open(path, encoding="utf-8", errors="replace") as file:
                text = file.read()
            return "" if "\0" in text else text
    return ""
