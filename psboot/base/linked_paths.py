"""Makes paths absolute while keeping the symlinks in $PWD and $HOME.

The target of a symlinked home folder may have another name on the compute nodes.
"""

import os


def through_user_links(path: str) -> str:
    """Rewrite a path under the real $PWD or $HOME so that it goes through their symlinks."""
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
