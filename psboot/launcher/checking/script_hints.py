"""Scans the trainer's source for its libraries, framework and flags, and warns of a mismatch."""

import ast
import re
import warnings

from psboot.agent.preload.automatic import AUTO, SAFE
from psboot.base.script_imports import SCAN_MODULE, ScriptImports
from psboot.plan.cluster_flags import FLAG_VALUES, SPELLINGS
from psboot.plan.frameworks import is_tf_ps_by_default
from psboot.plan.python_command import PythonCommand, parse_wrapped_python
from psboot.runs.hints import fitting_cluster_flags
from psboot.runs.snapshots.levels import text_of
from psboot.spec.settings import Settings

_MAX_FILES = 12
# The likely framework is that of the first of these names in the script, or else of the first of
# these libraries that it imports.
_NAMES = {
    "ParameterServerStrategy": "tf_coordinator",
    "MultiWorkerMirroredStrategy": "tf_mirrored",
    "replica_device_setter": "tf_ps",
}
_LIBRARIES = {
    "ray": {"ray"},
    "jax": {"jax", "flax"},
    "slurm": {"lightning", "pytorch_lightning", "submitit"},
    "torch": {"torch", "accelerate", "deepspeed", "transformers"},
    "tf_ps": {"tensorflow"},
}
_WRITTEN_FOR = {"ray": "Ray", "jax": "JAX", "slurm": "Lightning or srun", "torch": "PyTorch"}
warnings.filterwarnings("ignore", module=SCAN_MODULE)


class _Script(ScriptImports):
    """Also collects the cluster flags that the script's strings name."""

    def __init__(self, kind: str, target: str) -> None:
        self.flags: set[str] = set()
        super().__init__(kind, target, _MAX_FILES)

    def _visit(self, node: ast.AST, package: str) -> None:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = [word.lstrip("-") for word in re.split(r"[ ,]+", node.value[:300])]
            names = FLAG_VALUES.keys() & words
            if 2 * len(names) > len(words):  # A help text may mention a task, too.
                self.flags |= names
        super()._visit(node, package)


def read_script(settings: Settings) -> dict[str, object]:
    """Return the settings that follow from the command's script, or from an Executor's caller."""
    if settings.is_executor:
        script = _Script(*settings.callers_script)
        is_used = bool(script.used_in_functions.intersection(SAFE))
        return _default_preload(settings, script) if is_used else {}
    if python := parse_wrapped_python(settings.command):
        script = _Script(python.kind, python.target)
    elif path := next((word for word in settings.command if word.endswith(".py")), None):
        script = _Script("script", path)
    else:
        return {}
    imported = {name.partition(".")[0] for name in script.modules}
    likely = [framework for name, framework in _NAMES.items() if name in script.words]
    likely += ["tf_ps"] if "ps_hosts" in script.flags else []
    likely += [framework for framework, names in _LIBRARIES.items() if names & imported]
    return {
        **(
            _default_preload(settings, script)
            if python and not _has_own_environment(python)
            else {}
        ),
        "libraries": tuple(name for name in SAFE if name in imported),
        "likely_framework": next(iter(likely), "plain"),
        "defined_flags": tuple(name for name in FLAG_VALUES if name in script.flags),
    }


def _default_preload(settings: Settings, script: _Script) -> dict[str, object]:
    """Add `auto` where it may gain something, so that no other script waits for a fork server."""
    early = {name.partition(".")[0] for name, is_early in script.modules.items() if is_early}
    if "preload" in settings.asked or settings.container or early.isdisjoint(SAFE):
        return {}
    return {"preload": (*settings.preload, AUTO)}


def _has_own_environment(python: PythonCommand) -> bool:
    """Tell whether a script lists its dependencies, for which uv makes it an environment."""
    is_script = python.wrapper and python.kind == "script"
    return bool(is_script and "# /// script" in text_of(python.target))


def script_warnings(settings: Settings) -> list[str]:
    """Warn if the user has left out a --framework or --cluster_flags that the script needs."""
    if not is_tf_ps_by_default(settings) or "cluster_flags" in settings.asked:
        return []
    if library := _WRITTEN_FOR.get(settings.likely_framework):
        return [
            f"warning: the script seems written for {library}, but with no --framework it runs as "
            f"tf_ps, where each copy would train alone; add --framework {settings.likely_framework}"
        ]
    # A parser that skips unknown flags, as TensorFlow's own does, would never complain.
    spelling = fitting_cluster_flags(settings.defined_flags)
    if settings.append_flags and spelling not in (None, settings.cluster_flags):
        flags = " ".join(f"--{name}" for name in SPELLINGS[spelling or ""])
        return [f"warning: the script seems to take {flags}; add --cluster_flags {spelling}"]
    return []
