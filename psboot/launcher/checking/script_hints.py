"""Scans the trainer's source for its libraries and likely framework, which hints then mention."""

from collections.abc import Sequence

from psboot.agent.preload.automatic import heavy_libraries
from psboot.base.script_imports import ScriptImports
from psboot.plan.python_command import parse_python

_MAX_FILES = 12
# The likely framework is the first one with a marker that appears in the script.
_FRAMEWORK_MARKERS = {
    "tf_coordinator": {"ParameterServerStrategy"},
    "tf_mirrored": {"MultiWorkerMirroredStrategy"},
    "jax": {"jax", "flax"},
    "slurm": {"lightning", "pytorch_lightning", "submitit"},
    "torch": {"torch", "accelerate", "deepspeed", "transformers"},
    "tf_ps": {"tensorflow"},
}


def read_script(command: Sequence[str]) -> dict[str, object]:
    """Return values for the settings `libraries` and `likely_framework`, if there is a script."""
    if python := parse_python(command):
        imports = ScriptImports(python.kind, python.target, _MAX_FILES)
    elif script := next((word for word in command if word.endswith(".py")), None):
        imports = ScriptImports("script", script, _MAX_FILES)
    else:
        return {}
    words = imports.words | {name.partition(".")[0] for name in imports.modules}
    likely = next(
        (name for name, markers in _FRAMEWORK_MARKERS.items() if markers & words), "plain"
    )
    libraries = tuple(heavy_libraries(imports)) if python else ()
    return {"libraries": libraries, "likely_framework": likely}
