"""The numbers that trials leave in result.json."""

import json
import os

from psboot.runs.folder import RunFolder


def trial_numbers(folder: RunFolder, trial: int) -> dict[str, float]:
    try:
        with open(os.path.join(folder.trial(trial), "result.json"), "rb") as file:
            result = json.load(file)
    except (OSError, ValueError):
        return {}
    items = result.items() if isinstance(result, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float)}
