"""Records the variables that libraries read while they are imported, and mends two known reads."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

# These files keep the task's rank. `renew_ranks` reads it again in each task.
_RENEWED = ("fabric/utilities/rank_zero.py", "torchmetrics/utilities/prints.py")
# What psboot's own code reads, it reads anew each time.
_OWN = (__file__, "python_hook/_psboot_port.py")
_LIGHTNING = ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")


@contextlib.contextmanager
def recording_reads() -> Iterator[set[str]]:
    """Yield the names that are looked up in `os.environ` meanwhile. C code is not seen."""
    names: set[str] = set()
    # Code that goes through all variables looks for a prefix, or starts a program.
    searchers: set[CodeType] = set()
    plain: Any = type(os.environ)

    class Recording(plain):  # type: ignore[misc]
        def __iter__(self) -> Any:
            searchers.add(_caller())
            return super().__iter__()

        def __getitem__(self, key: Any) -> Any:
            caller = _caller()
            if caller not in searchers and not caller.co_filename.endswith(_RENEWED + _OWN):
                names.add(os.fsdecode(key))
            return super().__getitem__(key)

    os.environ.__class__ = os.environb.__class__ = Recording
    try:
        yield names
    finally:
        os.environ.__class__ = os.environb.__class__ = plain


def renew_ranks() -> None:
    """Set the rank that Lightning and torchmetrics have read at import."""
    for module in filter(None, map(sys.modules.get, _LIGHTNING)):
        module.rank_zero_only.rank = module._get_rank() or 0  # noqa: SLF001
    if prints := sys.modules.get("torchmetrics.utilities.prints"):
        prints.rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", "0"))


def _caller() -> CodeType:
    frame = sys._getframe(2)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__") in (
        "os",
        "collections.abc",
        "_collections_abc",
    ):
        frame = frame.f_back
    return frame.f_code
