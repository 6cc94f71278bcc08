"""Paths as the user has them. The target of a linked home may have another name on the nodes."""

import os


def through_user_links(path: str) -> str:
    """Return an absolute path that goes through the user's links, where it lies behind them."""
    for name in ("PWD", "HOME"):
        linked = os.path.normpath(os.environ.get(name) or "/")
        real = os.path.realpath(linked)
        if os.path.isabs(linked) and real != linked and os.path.commonpath([path, real]) == real:
            return os.path.normpath(os.path.join(linked, os.path.relpath(path, real)))
    return path


def current_folder() -> str:
    return through_user_links(os.getcwd())


def absolute(path: str) -> str:
    # The shell leaves a ~ alone after `=`, and so does a flag file.
    path = os.path.expanduser(path)
    return (
        os.path.normpath(path) if os.path.isabs(path) else through_user_links(os.path.abspath(path))
    )
