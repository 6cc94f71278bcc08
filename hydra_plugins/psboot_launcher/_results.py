"""Passes a Hydra job's return value or error back to the sweeper as JSON. Nothing is pickled."""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import OmegaConf

_RESULT_FILE = "hydra_job.json"


class JobError(Exception):
    """Carries a failed job's traceback, or the reason why the job left no result."""


def write(folder: str, job: JobReturn) -> BaseException | None:
    """Save the job's return value or error in `folder`. Return the error, if there is one."""
    record: dict[str, Any] = {"working_dir": job.working_dir, "task_name": job.task_name}
    failure = None
    try:
        record["value"] = value = job.return_value
        record["is_tuple"] = isinstance(value, tuple)
    except Exception as error:  # noqa: BLE001 - Hydra hands over the job's error by raising it
        failure, error_class = error, type(error)
        record["error"] = [
            error_class.__module__,
            error_class.__name__,
            error.args,
            str(error),
            traceback.format_exc(),
        ]
    with open(os.path.join(folder, _RESULT_FILE), "w", encoding="utf-8") as file:
        json.dump(record, file, default=_to_json_value)
    if isinstance(record.get("value"), int | float | dict):
        numbers = value if isinstance(value, dict) else {"return_value": value}
        with (
            contextlib.suppress(FileExistsError),
            open(os.path.join(folder, "result.json"), "x", encoding="utf-8") as file,
        ):
            json.dump(numbers, file, default=_to_json_value)
    return failure


def _to_json_value(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, resolve=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):  # NumPy and PyTorch.
        return value.tolist()
    print(f"psboot: a {type(value).__name__} is not JSON, so Hydra gets its repr", file=sys.stderr)
    return repr(value)


def forget(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(os.path.join(folder, _RESULT_FILE))


def read_into(job: JobReturn, folder: str, why_missing: str) -> None:
    """Fill in `job` from its result file. Without that file, the job fails with `why_missing`."""
    try:
        with open(os.path.join(folder, _RESULT_FILE), encoding="utf-8") as file:
            record = json.load(file)
    except (OSError, ValueError):
        job.status, job.return_value = JobStatus.FAILED, JobError(why_missing)
        return
    job.working_dir, job.task_name = record["working_dir"], record["task_name"]
    if "error" in record:
        job.status, job.return_value = JobStatus.FAILED, _rebuild_error(*record["error"])
    else:
        value = tuple(record["value"]) if record["is_tuple"] else record["value"]
        job.status, job.return_value = JobStatus.COMPLETED, value


def _rebuild_error(module: str, name: str, args: list[Any], message: str, trace: str) -> Exception:
    """Recreate a job's error, with its original class if that class is already imported."""
    error_class = getattr(sys.modules.get(module), name, None)
    error: Exception = JobError(f"{name}: {message}")
    if isinstance(error_class, type) and issubclass(error_class, Exception):
        with contextlib.suppress(Exception):
            error = error_class(*args)
    error.__cause__ = JobError(trace)
    return error
