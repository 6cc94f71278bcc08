"""Formats many processes' stacks, grouping equal ones and putting the smallest group first."""

import re
from collections.abc import Iterator

from psboot.base.text import listed
from psboot.plan.roles import role_of_kind

_Frames = tuple[str, ...]
_NO_STACKS = (
    "no stacks: it is not Python, is stopped, or was started with -I, -E or its own PYTHONPATH"
)


def stack_lines(printed: str) -> Iterator[str]:
    """Format the output of `--role visit`, whose lines hold a task, a process number and text."""
    texts: dict[tuple[str, int], str] = {}
    for task, number, line in re.findall(r"^(\S+)\t([0-9]+)\t(.*)$", printed, re.MULTILINE):
        texts[task, int(number)] = f"{texts.get((task, int(number)), '')}{line}\n"
    groups: dict[tuple[int, _Frames], list[tuple[str, list[_Frames]]]] = {}
    for (task, number), text in sorted(texts.items(), key=lambda item: (len(item[0][0]), item[0])):
        threads = _threads(text)
        # A ps or a data loader always differs from the trainers, so it sorts after them.
        is_passive = role_of_kind(task.rpartition(".")[2].partition("-")[0]).is_passive
        priority = 3 if not threads else 2 if is_passive else int(number > 0)
        name = f"{task} (child {number})" if number else task
        groups.setdefault((priority, threads[0] if threads else ()), []).append((name, threads))
    for _, members in sorted(groups.items(), key=lambda item: (item[0][0], len(item[1]))):
        (first, threads), names = members[0], listed((name for name, _ in members), 16)
        yield f"{names}:"
        yield from threads[0] if threads else [f"  {_NO_STACKS}"]
        for frames in dict.fromkeys(threads[1:]):
            yield f"  in another thread of {first}:"
            yield from (f"  {frame}" for frame in frames)
        yield ""


def _threads(text: str) -> list[_Frames]:
    """Return each thread's frames in traceback order, the main thread first."""
    stacks = re.findall(r"most recent call first\):\n((?:  File .*\n)+)", text)
    user_stacks = [
        frames for frames in stacks if "python_hook/sitecustomize" not in frames.split("\n")[0]
    ]
    return [tuple(reversed(frames.splitlines())) for frames in reversed(user_stacks)]
