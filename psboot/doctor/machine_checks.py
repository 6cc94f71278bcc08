"""Checks the interpreter, packages, GPUs and base folder of the machine that starts psboot."""

import importlib
import os
import shutil
import sys
from collections.abc import Iterator

from psboot.base.errors import Refused
from psboot.base.text import counted, size
from psboot.doctor.findings import Finding
from psboot.hardware.visibility import machine_gpus
from psboot.launcher.checking import checks
from psboot.runs.provenance import installed_packages

_LOW_SPACE_BYTES = 1024**3


def check_machine(base_folder: str) -> Iterator[Finding]:
    packages = installed_packages()
    versions = f"Python {packages['python']}, psboot {packages['psboot']}"
    yield Finding("ok", "interpreter", f"{sys.executable} ({versions})")
    for module in ("grpc", "cryptography.x509", "pynvml", "rich", "absl.flags"):
        try:
            importlib.import_module(module)
        except ImportError as error:
            yield Finding(
                "FAIL", module, str(error), "Install psboot again, with its dependencies."
            )
    try:
        checks.tensorflow_is_installed()
        yield Finding("ok", "TensorFlow", packages.get("tensorflow", "installed"))
    except Refused:
        fix = "Only the reference trainer needs it; install psboot with the [tensorflow] extra."
        yield Finding("warn", "TensorFlow", "not installed", fix)
    yield Finding("ok", "GPUs", f"{counted(len(machine_gpus(os.environ)), 'GPU')} on this machine")
    yield _check_base_folder(base_folder)


def _check_base_folder(path: str) -> Finding:
    try:
        free = shutil.disk_usage(checks.writable_folder(path)).free
    except Refused as error:
        return Finding("FAIL", "base folder", str(error))
    if free < _LOW_SPACE_BYTES:
        fix = "Free some space, or choose another --base_folder."
        return Finding(
            "warn" if free else "FAIL", "base folder", f"{path} has {size(free)} free", fix
        )
    return Finding("ok", "base folder", f"{path} is writable, with {size(free)} free")
