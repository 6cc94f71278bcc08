"""Imports the trainer's absl flags into this process, and checks values against them."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from psboot.base.errors import Refused
from psboot.spec.arguments import Assignment
from psboot.spec.trainer_flags import TrainerFlag, Usage, own_names


class AbslFlags:
    """The flags that `modules` define. Raises Refused if one cannot be imported."""

    def __init__(self, modules: Sequence[str], folders: Sequence[str]) -> None:
        with _importing_from([*reversed(folders), os.getcwd()]):
            for module in modules:
                _import(module)
        by_module = flags.FLAGS.flags_by_module_dict()
        trainer_names = {
            flag.name
            for module, module_flags in by_module.items()
            if not module.startswith("absl.")
            for flag in module_flags
        }
        self.by_name = {name: _describe(flags.FLAGS[name], trainer_names) for name in flags.FLAGS}

    def check(self, usage: Usage) -> None:
        for name, value in usage.swept:
            if name in flags.FLAGS:
                _check_swept(name, value)
        for assignment in usage.assignments:
            _parse(assignment)
        flags.FLAGS.mark_as_parsed()
        for name in own_names(self):
            for validator in flags.FLAGS[name].validators:
                if not any(needed in usage.set_later for needed in validator.get_flags_names()):
                    _verify(validator)


@contextlib.contextmanager
def _importing_from(folders: Sequence[str]) -> Iterator[None]:
    # A check should leave no __pycache__ in the user's folder.
    sys.path[:0] = folders
    previous, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = previous
        for folder in folders:
            sys.path.remove(folder)


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code
        raise Refused(
            f"--flag_modules: importing {module!r} raised {type(error).__name__}: {error}. "
            "Name modules as `import` would from this folder, as in my_flags or conf.flags."
        ) from None


def _describe(flag: "flags.Flag[Any]", trainer_names: set[str]) -> TrainerFlag:
    default = f" [{flag.default}]" if flag.default not in (None, False, "", []) else ""
    return TrainerFlag(
        flag.name,
        is_switch=bool(flag.boolean),
        is_on=flag.default is True,
        repeats=isinstance(flag, flags.MultiFlag),
        is_builtin=flag.name not in trainer_names,
        help=" ".join(flag.help.split()) + default,
    )


def _parse(assignment: Assignment) -> None:
    try:
        flags.FLAGS[assignment.name].parse(assignment.value)
    except (flags.Error, ValueError, TypeError) as error:
        problem = str(error).rpartition(f"{assignment.value}: ")[2]
        if problem.startswith(("invalid literal", "could not convert")):
            problem = "it takes a " + ("whole number" if "int()" in problem else "number")
        elif "Non-boolean" in problem:
            problem = "it takes true or false"
        raise assignment.refusal(problem) from None


def _check_swept(name: str, value: str) -> None:
    try:
        flags.FLAGS[name].parser.parse(value)
    except (ValueError, TypeError) as error:
        raise Refused(f"--sweep: the trainer's --{name} cannot be {value!r}: {error}") from None


def _verify(validator: Any) -> None:
    try:
        validator.verify(flags.FLAGS)
    except Exception as error:  # noqa: BLE001 - the user's code
        shown = validator.print_flags_with_values(flags.FLAGS)
        raise Refused(f"the trainer refuses {shown}: {error}") from None
