"""Brings the stored settings of an earlier format up to date, whenever a run is opened.

The folder itself is left as it is, since it may be a colleague's, or a running job may read it.
"""

from typing import Any

from psboot.spec.settings import FORMAT, Settings


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of today's `Settings` for those of a settings.json."""
    if stored.get("format", 1) == 1:
        stored = stored | _changes_since_format_1(stored)
    others = [item for item in stored.items() if item[0] not in Settings.__struct_fields__]
    return stored | {"format": FORMAT, "backend_fields": others}


def _changes_since_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    return {
        "has_own_job": stored.get("backend") == "slurm" and not stored.get("in_allocation"),
        "after": list(filter(None, [stored.get("after")])),
        "predecessors": list(filter(None, [stored.get("predecessor")])),
    }
