"""Adjusts the paths that would name something else when a command runs in a `--snapshot` copy.

Relative paths within the tree need nothing, thanks to the links. Two kinds of path are left: an
absolute one to a copied file, and a relative one that leads out of the tree or into a run's folder.
"""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from psboot.base.linked_paths import current_folder
from psboot.runs.folder import RunFolder
from psboot.runs.snapshots.environments import keeping_environments, project_folders
from psboot.runs.snapshots.snapshot import Snapshot
from psboot.spec.settings import Settings


def run_from_copy(snapshot: Snapshot, settings: Settings, earlier: Settings | None) -> Settings:
    """Return settings that run from the copy. `earlier` is the run's last one from a copy."""
    paths = _Paths(snapshot, settings.stage, earlier)
    swept = ((value, paths.word(value)) for value in _swept_values(settings))
    return replace(
        settings,
        work_dir=snapshot.work_dir,
        snapshot_root=snapshot.root,
        snapshot_levels=snapshot.levels,
        command=paths.command(settings.command),
        ps_command=paths.command(settings.ps_command),
        sidecar=tuple(replace(s, command=paths.command(s.command)) for s in settings.sidecar),
        service=tuple(replace(s, command=paths.command(s.command)) for s in settings.service),
        trainer_flags=tuple(map(paths.word, settings.trainer_flags)),
        resume_arg=tuple(map(paths.word, settings.resume_arg)),
        env=tuple((name, paths.search_path(text)) for name, text in settings.env),
        swept_paths=tuple(sorted(pair for pair in swept if pair[0] != pair[1])),
        checkpoint=paths.pattern(settings.checkpoint, _words(settings)),
    )


def all_words(settings: Settings) -> list[str]:
    """Return the words of every command of a run, and its lines of --setup."""
    commands = (settings.ps_command, *(s.command for s in (*settings.sidecar, *settings.service)))
    return [*_words(settings), *settings.setup, *(word for words in commands for word in words)]


def words_for_copy(snapshot: Snapshot, words: Iterable[str]) -> list[str]:
    """Adjust words that reach the trainer in another way than through its command."""
    return list(map(_Paths(snapshot, (), None).word, words))


def environment_for_copy(
    snapshot: Snapshot, typed: Settings, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return the environment in which programs and modules come from the copy."""
    paths = _Paths(snapshot, (), None)
    folders = project_folders(snapshot.root, snapshot.contents.names)
    commands = " ".join((*all_words(typed), *snapshot.shell_scripts(all_words(typed)).values()))
    return {
        **keeping_environments(folders, commands, environ),
        **{n: paths.search_path(environ[n]) for n in ("PATH", "PYTHONPATH") if environ.get(n)},
        # For the Python hook, which redirects editable installs.
        "PSBOOT_SNAPSHOT_ROOT": snapshot.root,
        "PSBOOT_SNAPSHOT_COPY": snapshot.place,
    }


class _Paths:
    def __init__(self, snapshot: Snapshot, staged: Iterable[str], earlier: Settings | None) -> None:
        self._snapshot, self._staged, self._here = snapshot, set(staged), current_folder()
        self._real_here = os.path.realpath(self._here)
        self._earlier_words = set(_words(earlier)) if earlier else set()

    def command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """Adjust a command. A bare program name is left for PATH to resolve."""
        return tuple(self.word(w) if index or "/" in w else w for index, w in enumerate(words))

    def search_path(self, text: str) -> str:
        return ":".join(map(self.word, text.split(":")))

    def word(self, word: str) -> str:
        """Adjust a word such as PATH, NAME=PATH or NAME=[PATH,PATH]."""
        for prefix, value in _splits(word):
            original = os.path.normpath(os.path.join(self._here, value))
            if original in self._staged:  # `--stage` knows its files by their original paths.
                return prefix + original + "/" * value.endswith("/")
            if earlier := self._as_before(prefix, value, original):
                return earlier
            if copy := self._in_copy(value):
                return prefix + copy
        return re.sub(r"[^=,\[\]]+", lambda part: self._path(part[0]), word)

    def pattern(self, pattern: str, words: Iterable[str]) -> str:
        """Adjust the --checkpoint glob like the word that names its folder, if there is one."""
        normal = os.path.normpath(pattern)
        for word in words if pattern else ():
            for prefix, value in _splits(word):
                folder = os.path.normpath(value)
                if f"{normal}/".startswith(f"{folder}/"):
                    moved = os.path.normpath(self.word(word).removeprefix(prefix))
                    rest = normal.removeprefix(folder)
                    return pattern if moved == folder else glob.escape(moved) + rest
        return (
            os.path.join(glob.escape(self._here), pattern) if self._leads_out(pattern) else pattern
        )

    def _path(self, path: str) -> str:
        return (
            os.path.join(self._here, path) if self._leads_out(path) else self._in_copy(path) or path
        )

    def _in_copy(self, path: str) -> str | None:
        """Return the copy of what an absolute path names, if it has one."""
        name = self._snapshot.name_of(path) if re.match(r"/(?!/)", path) else None
        if name is None or not self._snapshot.is_copied(name):
            return None
        return self._snapshot.in_copy(name) + "/" * path.endswith("/")

    def _leads_out(self, path: str) -> bool:
        """Tell whether a relative path leaves the tree, or enters a run's folder."""
        if os.path.isabs(path) or ("/" not in path and path != ".."):
            return False
        folder, own = self._real_here, self._snapshot.folder
        for part in path.split("/"):
            folder = os.path.normpath(os.path.join(folder, part))
            is_own_run = part == own.name and os.path.realpath(folder) == os.path.realpath(own.path)
            if self._snapshot.name_of(folder) is None or is_own_run or RunFolder(folder).exists():
                return True
        return False

    def _as_before(self, prefix: str, value: str, original: str) -> str | None:
        """Return the word as the last submission had it, if the run may have saved there.

        For example, an earlier release may have made `--out=models` into `--out=/tree/models`. The
        run must go on there, although the word would now stay as it is.
        """
        if not self._earlier_words:
            return None
        snapshot, name = self._snapshot, self._snapshot.name_of(original)
        places = [value, *([snapshot.in_copy(name)] if name else [])]
        # A bare name that gets a link leads to the original as it is, and may be no path at all.
        if "/" in value or not name or snapshot.is_copied(name) or _is_own(snapshot.in_copy(name)):
            places.append(original)
        for place in places:
            is_there = os.path.exists(os.path.join(snapshot.work_dir, place))
            if prefix + place in self._earlier_words and is_there:
                return prefix + place
        return None


def _is_own(path: str) -> bool:
    return os.path.exists(path) and not os.path.islink(path)


def _splits(word: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a word as a prefix and a value: whole, and after each `=`."""
    for start in (0, *(match.end() for match in re.finditer("=", word))):
        if word[start:]:
            yield word[:start], word[start:]


def _swept_values(settings: Settings) -> set[str]:
    rows = settings.sweep_file.rows if settings.sweep_file else ()
    columns = (*rows, *(axis.values for axis in settings.sweep))
    return {value for values in columns for value in values if value}


def _words(settings: Settings) -> list[str]:
    """Return the words that the trainer gets, any of which may name the folder that it saves in."""
    swept_paths = dict(settings.swept_paths)
    return [
        *settings.command,
        *settings.trainer_flags,
        *(part for _, text in settings.env for part in text.split(":")),
        *(swept_paths.get(value, value) for value in sorted(_swept_values(settings))),
    ]
