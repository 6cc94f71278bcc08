"""Makes paths absolute while keeping the symlinks in $PWD and $HOME.

The target of a symlinked home folder may have another name on the compute nodes. A process
that works for a laptop stands among the laptop's files, and names them by their place on the cluster.
"""

import os

from psboot.base import laptop


def through_user_links(path: str) -> str:
    """Rewrite a path under the real $PWD or $HOME so that it goes through their symlinks."""
    if (mirror := _mirror()) and path.startswith(f"{mirror}/"):
        return path.removeprefix(mirror)
    for name in ("PWD", "HOME"):
        linked = os.path.normpath(os.environ.get(name) or "/")
        real = os.path.realpath(linked)
        if os.path.isabs(linked) and real != linked and os.path.commonpath([path, real]) == real:
            return os.path.normpath(os.path.join(linked, os.path.relpath(path, real)))
    return path


def current_folder() -> str:
    return through_user_links(os.getcwd())


def absolute(path: str) -> str:
    # Neither the shell (after `=`) nor a flag file expands a ~.
    path = os.path.expanduser(path)
    return (
        os.path.normpath(path) if os.path.isabs(path) else through_user_links(os.path.abspath(path))
    )


def enter(folder: str) -> None:
    """Make an absolute path the current folder."""
    if mirror := _mirror():
        os.makedirs(mirror + folder, exist_ok=True)
    os.chdir(mirror + folder)
    os.environ["PWD"] = folder


def nearest_existing(path: str) -> str:
    """Return an absolute path, or the deepest folder above it that exists."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _mirror() -> str:
    return laptop.served.mirror if laptop.served else ""
