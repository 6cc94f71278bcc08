"""`--snapshot`: chooses the files of the working tree that a run gets a copy of.

The run works in `code/`, where those files are copies and all others are links to the originals.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from psboot.base import git, laptop
from psboot.base.errors import Refused
from psboot.base.linked_paths import absolute, through_user_links
from psboot.base.text import listed
from psboot.runs.folder import RunFolder
from psboot.runs.record import RunRecord
from psboot.runs.snapshots.copy import CodeFolder, Contents, with_parents
from psboot.runs.snapshots.environments import pixi_configs
from psboot.runs.snapshots.levels import levels_reached, text_of
from psboot.runs.snapshots.links import TreeLinks, is_python_code
from psboot.runs.snapshots.neighbours import (
    Neighbours,
    move_copy,
    place_among_neighbours,
    place_of_copy,
)


class Snapshot:
    """The files to copy from the git work tree that contains `origin`, or else from `origin`.

    With `source`, they come from that run's copy. `earlier_root` is the tree that was copied last.
    `words` are those of the command, which may lead out of the tree as the files may. For a laptop,
    the files are those that it has sent.
    """

    def __init__(
        self,
        folder: RunFolder,
        origin: str = ".",
        earlier_root: str = "",
        source: RunRecord | None = None,
        words: Sequence[str] = (),
    ) -> None:
        self.folder, self.source, self.notes = folder, source, list[str]()
        # The files are read below `_root`, and the links lead to `root`.
        if sent := laptop.served:
            self._root, self.root = sent.mirror + sent.folder, sent.folder
            work_name, is_tracked = os.path.relpath(absolute(origin), self.root), sent.is_tracked
        elif os.path.isdir(origin):
            origin = os.path.realpath(origin)
            self._root = git.top_of(origin) or origin
            self.root = through_user_links(self._root)
            work_name = os.path.relpath(origin, self._root)
            is_tracked = git.project_files(self._root, self._holds_runs)
        else:
            raise Refused(f"{origin}, which --snapshot copies, is gone. Put it back first.")
        self._real_root = os.path.realpath(self.root)
        self._earlier_root = earlier_root or self.root
        self._links = TreeLinks(folder, self.root, work_name)
        is_tracked = _without_placeholders(is_tracked, self.root)
        self._listed = with_parents(is_tracked)
        self.contents = (
            self._contents_of_run(source)
            if source
            else self._contents_of_tree(self._without_linked_folders(is_tracked))
        )
        self.contents.files |= pixi_configs(self._root, self.contents.names)
        self._copied = with_parents(self.contents.names) | {work_name}
        self.levels = self._levels_reached(work_name, words)
        self.place = (
            place_among_neighbours(folder, self._real_root)
            if self.levels
            else place_of_copy(folder)
        )
        self.work_dir = self.in_copy(work_name)

    def name_of(self, path: str) -> str | None:
        """Return an absolute path relative to the tree's root, or None if it is outside."""
        for root in (self.root, self._root, self._real_root):
            if os.path.commonpath([os.path.normpath(path), root]) == root:
                return os.path.relpath(path, root)
        return None

    def is_copied(self, name: str) -> bool:
        return name in self._copied

    def is_newer_than_source(self, name: str) -> bool:
        """Tell whether git lists a file that the copy of the `source` run lacks."""
        return name in self._listed and not self.is_copied(name)

    def in_copy(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.place, name))

    def shell_scripts(self, words: Iterable[str]) -> dict[str, str]:
        """Return the text, without comments, of each copied shell script that the words name."""
        scripts = {}
        for word in (part for text in words for part in (text, *text.split())):
            source = self.contents.files.get(self.name_of(os.path.abspath(word)) or "")
            text = text_of(source) if source else ""
            if text and (word.endswith(".sh") or re.match(r"#!.*sh\b", text)):
                scripts[word] = re.sub(r"(?m)^\s*#.*", "", text)
        return scripts

    def copy(self, copied_at: float) -> list[str]:
        """Update the copy, and return notes for the user. `copied_at` is the last copy's time."""
        if self._earlier_root != self.root:
            TreeLinks(self.folder, self._earlier_root).remove()
            Neighbours(self.folder, self._earlier_root).unlink()
        move_copy(self.folder, self.place)
        self._links.make_room_for(self._copied)
        notes = CodeFolder(self.folder, copied_at).update(self.contents)
        os.makedirs(self.work_dir, exist_ok=True)
        # Python files that git ignores, such as generated ones, are linked like any other.
        self._links.add(lambda name, path: name in self._listed and is_python_code(path))
        Neighbours(self.folder, self.root).link(self.levels)
        return [*self.notes, *notes]

    def _levels_reached(self, work_name: str, words: Sequence[str]) -> int:
        # A file that the command names may be one that git ignores, such as a local configuration.
        named = (word.rpartition("=")[2] for word in words)
        files = {
            os.path.join(work_name, os.path.basename(p)): p for p in named if os.path.isfile(p)
        }
        # A word that is only a path is made absolute instead.
        shell_lines = (word for word in words if " " in word)
        return levels_reached(self._real_root, work_name, files | self.contents.files, shell_lines)

    def _without_linked_folders(self, is_tracked: dict[str, bool]) -> list[str]:
        """Leave out the folders that the run reaches by a link, since it may be saving there."""
        code = with_parents(
            name
            for name, tracked in is_tracked.items()
            if name.endswith(".py") or (tracked and not _is_placeholder(name))
        )
        folders = self._listed - is_tracked.keys() - code
        linked = sorted(f"{name}/" for name in folders if self._links.is_link(name))
        if linked:
            self.notes.append(
                f"--snapshot does not copy {listed(linked, 4)}, where the run may be saving. "
                "To have files there copied, `git add` them"
            )
        prefixes = tuple(linked)
        return [name for name in is_tracked if not name.startswith(prefixes)]

    def _contents_of_tree(self, names: list[str]) -> Contents:
        contents, copied = Contents(), with_parents(names)
        for name in names:
            path = os.path.join(self._root, name)
            if not os.path.islink(path):
                contents.files[name] = path
            elif self.name_of(real := os.path.realpath(path)) in copied:
                contents.links[name] = os.path.relpath(real, os.path.dirname(path))
            elif not self._links.leads_to_runs(path):
                contents.links[name] = through_user_links(real)
        return contents

    def _contents_of_run(self, run: RunRecord) -> Contents:
        contents, changed = CodeFolder(run.folder, run.view.submitted_at).contents()
        self.notes.append(f"the code comes from {run.folder.code}, not from the working tree")
        if changed:
            self.notes.append(
                f"{listed(changed, 4)} changed there after the copy was made, so the working "
                "tree's is taken"
            )
        paths = {name: os.path.join(self._root, name) for name in changed}
        contents.files.update({name: path for name, path in paths.items() if os.path.isfile(path)})
        return contents

    def _holds_runs(self, folder: str) -> bool:
        base_folder = os.path.realpath(os.path.dirname(self.folder.path))
        return folder == base_folder or RunFolder(folder).exists()


def _is_placeholder(name: str) -> bool:
    return os.path.basename(name).startswith((".gitkeep", ".keep", ".gitignore", "README"))


def _without_placeholders(is_tracked: Mapping[str, bool], root: str) -> dict[str, bool]:
    """Leave out files that only keep a folder for data or outputs in git, so that it gets a link."""
    folders = with_parents(name for name in is_tracked if not _is_placeholder(name))
    return {
        name: tracked
        for name, tracked in is_tracked.items()
        if (folder := os.path.dirname(name) or ".") in folders
        or not os.path.lexists(os.path.join(root, folder))
    }


def has_snapshot(run: RunRecord) -> bool:
    """Tell whether a run's latest submission works in a copy of the code."""
    submitted = run.view.submitted
    return submitted is not None and run.settings.work_dir != submitted.work_dir
