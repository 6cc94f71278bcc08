"""Gives a worker a `__main__` that stands for the caller's script.

Python's own pickle, which `multiprocessing` and `torch.save` use, finds a function or a class only
by its name in its module.
"""

import os
import sys
import types

# The script's path or its module's name, and whether this process is importing it just now.
VARIABLE, IMPORTING = "PSBOOT_CALLERS_SCRIPT", "PSBOOT_IS_IMPORTING_SCRIPT"


def find_script() -> str:
    """Return the path of this program's script, its name if it runs with -m, or "" in a notebook."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    path = getattr(main, "__file__", "")
    return os.path.abspath(path) if os.path.isfile(path) else ""


def is_named_in_script(value: object) -> bool:
    """Tell whether a value is a function or a class that the script defines at its top level."""
    is_definition = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
    return is_definition and vars(sys.modules["__main__"]).get(value.__name__) is value  # type: ignore[attr-defined]


def replace_main() -> types.ModuleType:
    """Put an empty module in the place of this process's `__main__`, and return it."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    return main


def let_children_import(script: str) -> None:
    """Have the processes that this one spawns find the script's names."""
    if script:
        snapshot = sys.modules.get("_psboot_snapshot")
        os.environ[VARIABLE] = snapshot.redirected(script) if snapshot else script
        sys.modules["__main__"].__file__ = os.path.join(
            os.path.dirname(__file__), "spawned_main.py"
        )
