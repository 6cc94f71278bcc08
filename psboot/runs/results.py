"""Reads the metrics that a run or a trial writes to its result.json."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from psboot.base.text import listed, size
from psboot.runs.folder import RunFolder
from psboot.runs.view import TaskView
from psboot.spec.settings import Settings

MAX_BYTES = 16 * 1024 * 1024
_MAX_DEPTH = 32
# The exponent is short, so that a hash such as "1234e567" is not taken for a number.
_NUMBER = re.compile(
    r"\s*[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e-[0-9]+|e\+?[0-9]{1,2})?\s*|nan|-?inf", re.IGNORECASE
)
# Text such as "0,5", "93%" or "tensor(0.5)", which is meant as a number but is ambiguous.
_ALMOST_A_NUMBER = re.compile(r"\s*[-+]?[0-9][0-9.,_ ]*%?\s*|\w+(\.\w+)?\([-+]?[0-9].*\)")


class Result(NamedTuple):
    """The numeric results, and the problem that kept any from being read."""

    numbers: dict[str, float]
    problem: str = ""
    # The whole JSON object. In a trial's, the top-level numeric strings have become numbers.
    whole: dict[str, Any] | None = None


def run_result(folder: RunFolder, earlier_result_time: int) -> Result:
    """Return the result in train/, unless it is still the one that an earlier command wrote."""
    if earlier_result_time and earlier_result_time == _result_time(folder):
        return Result({}, "is from an earlier command")
    return _read(os.path.join(folder.train, "result.json"))


def time_of_earlier_result(settings: Settings, earlier: Settings | None) -> int:
    """Return the `earlier_result_time` for a new submission."""
    parts = ("given", "env", "setup", "container")
    if earlier and all(getattr(settings, name) == getattr(earlier, name) for name in parts):
        return earlier.earlier_result_time
    return _result_time(RunFolder(settings.run_dir))


def _result_time(folder: RunFolder) -> int:
    with contextlib.suppress(OSError):
        return os.stat(os.path.join(folder.train, "result.json")).st_mtime_ns
    return 0


def trial_result(folder: RunFolder, trial: int) -> Result:
    result = _read(os.path.join(folder.trial(trial), "result.json"))
    return result._replace(whole=result.whole and result.whole | _as_json(result.numbers))


def trial_results(folder: RunFolder, trials: Iterable[TaskView]) -> dict[int, Result]:
    """Return each trial's result by its number. It is empty unless the trial has succeeded."""
    return {
        t.task.index: trial_result(folder, t.task.index) if t.state == "succeeded" else Result({})
        for t in trials
    }


def _read(path: str) -> Result:
    if not os.path.lexists(path):
        return Result({})
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_BYTES:
            return Result({}, f"is not a file of at most {size(MAX_BYTES)}")
        with open(path, "rb") as file:
            content = json.load(file)
        result = _numbers_in(content)
        is_object = isinstance(content, dict)
        return result._replace(whole=_as_json(content) if is_object else None)
    except OSError as error:
        return Result({}, f"cannot be read: {error.strerror}")
    except RecursionError:
        return Result({}, "is nested too deeply")
    except ValueError as error:
        return Result({}, f"is not valid JSON: {error}")


def _as_json(value: Any, depth: int = 0) -> Any:
    """Return a value that strict JSON can hold: NaN, infinity and too deep nesting become null."""
    if depth > _MAX_DEPTH or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, dict):
        return {key: _as_json(item, depth + 1) for key, item in value.items()}
    return [_as_json(item, depth + 1) for item in value] if isinstance(value, list) else value


def _numbers_in(result: object) -> Result:
    if not isinstance(result, dict):
        return Result({}, 'is not an object, such as {"loss": 0.5}')
    numbers: dict[str, float] = {}
    unclear = []
    for name, value in result.items():
        if type(value) in (int, float):
            numbers[name] = value
        elif isinstance(value, str) and _NUMBER.fullmatch(value):
            numbers[name] = float(value)
            with contextlib.suppress(ValueError):
                numbers[name] = int(value)
        elif isinstance(value, str) and _ALMOST_A_NUMBER.fullmatch(value):
            unclear.append(f"{name}={value[:30]!r}")
    if unclear:
        return Result(numbers, f"has text where a number seems meant: {listed(unclear, 3)}")
    return Result(numbers, "" if numbers else "has no number at its top level")
