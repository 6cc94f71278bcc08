"""Tells a whole save from an unfinished one, by the signs that its saver leaves."""

import contextlib
import fnmatch
import glob
import itertools
import os
import stat
from collections.abc import Sequence

from psboot.plan.checkpoint_names import form_of, is_temporary
from psboot.plan.savers import SAVERS, Saver

# These limit the load on a shared file system.
_MAX_COMPARED, _MAX_FOLDERS_IN_EACH = 8, 16


def defect_of(path: str, newest_first: Sequence[str], marker: str) -> str | None:
    """Say why one of the matches is no whole save, if it is none.

    `marker` is the user's own sign of a whole folder, which replaces the signs that savers leave.
    """
    for saver in SAVERS:
        if saver.last_ending and not os.path.lexists(path) and not marker:
            last = path + saver.last_ending
            return _defect_of_file(last) if os.path.lexists(last) else _lacks(last)
    if defect := _defect_of_file(path):
        return defect
    if marker:
        return None if os.path.lexists(os.path.join(path, marker)) else _lacks(marker)
    for saver in SAVERS:
        if defect := _unfinished_mark(saver, path):
            return defect
    return _defect_of_folder(path, newest_first) if os.path.isdir(path) else None


def _defect_of_folder(path: str, newest_first: Sequence[str]) -> str | None:
    names = (name for _, _, files in os.walk(path) for name in files)
    if all(is_temporary(name, "") for name in names):
        return "holds no finished file"
    others = _others_of_its_form(path, newest_first)
    for saver in SAVERS:
        if saver.last_file and (defect := _missing_last_file(saver, path, others)):
            return defect
        if saver.tracker and (defect := _untracked(saver, path, others, newest_first)):
            return defect
    return None


def _lacks(path: str) -> str:
    return f"has no {os.path.basename(path)}"


def _defect_of_file(path: str) -> str | None:
    try:
        status = os.stat(path)
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    return None if status.st_size or stat.S_ISDIR(status.st_mode) else "is empty"


def _unfinished_mark(saver: Saver, path: str) -> str | None:
    target = os.path.realpath(path)
    for template in saver.unfinished_marks:
        mark = template.format(path=target, stem=os.path.splitext(target)[0])
        if os.path.lexists(mark):
            return f"is marked as unfinished by {os.path.basename(mark)}"
    return None


def _others_of_its_form(path: str, matches: Sequence[str]) -> list[str]:
    form = form_of(path)
    others = (other for other in matches if other != path and form_of(other) == form)
    return list(itertools.islice(others, _MAX_COMPARED))


def _holds(folder: str, pattern: str) -> bool:
    return bool(pattern and glob.glob(pattern, root_dir=folder))


def _missing_last_file(saver: Saver, path: str, others: Sequence[str]) -> str | None:
    """Say that a folder lacks the file that its saver writes last, if it does."""
    if saver.typical_file and not saver.is_sign_optional:
        # Other savers use such a one for each part of their state, in a folder of its own.
        for folder, _, names in itertools.islice(os.walk(path), _MAX_FOLDERS_IN_EACH):
            if fnmatch.filter(names, saver.typical_file) and not _holds(folder, saver.last_file):
                return _lacks(saver.last_file)
    if _holds(path, saver.last_file):
        return None
    if others:
        is_expected = any(_holds(other, saver.last_file) for other in others)
    else:
        is_expected = _holds(path, saver.typical_file)
    return _lacks(saver.last_file) if is_expected else None


def _untracked(
    saver: Saver, path: str, others: Sequence[str], newest_first: Sequence[str]
) -> str | None:
    """Say that a folder is newer than the one that its saver's tracker names, if it is."""
    folder = os.path.dirname(path)
    if not os.path.exists(tracker := os.path.join(folder, saver.tracker)):
        is_first_save = not others and _holds(path, saver.typical_file)
        return f"has no {saver.tracker} beside it" if is_first_save else None
    with contextlib.suppress(OSError, ValueError), open(tracker, encoding="utf-8") as file:
        text = file.readline(255).strip()
        name = saver.tracked_name.format(int(text)) if text.isdecimal() else text
        if newest_first.index(path) < newest_first.index(os.path.join(folder, name)):
            return f"is newer than {name}, which {saver.tracker} names as the last whole save"
    return None
