"""Serves as `__main__` in a process that an Executor's call has spawned.

It imports the caller's script only when the process asks for one of the script's names, so a script
that spawns nothing of its own needs no `if __name__ == "__main__"`. Its own names begin with
an underscore, so that they hide none of the script's.
"""

import functools as _functools
import os as _os
import runpy as _runpy
import typing as _typing

from psboot.executor import callers_script as _callers_script


@_functools.cache
def _import_script() -> dict[str, _typing.Any]:
    script = _os.environ[_callers_script.VARIABLE]
    run = _runpy.run_path if _os.path.isabs(script) else _runpy.run_module
    _os.environ[_callers_script.IMPORTING] = "1"
    try:
        return run(script, run_name="__mp_main__")
    finally:
        del _os.environ[_callers_script.IMPORTING]


def __getattr__(name: str) -> object:
    is_special = name.startswith("__") or _callers_script.IMPORTING in _os.environ
    if is_special or name not in _import_script():
        raise AttributeError(name)
    return _import_script()[name]
