"""The trainer's absl flags: loading their modules, and checking what was given."""

import contextlib
import importlib
import os
import sys
from collections.abc import Collection, Iterator, Sequence

from absl import flags

from psboot.base.errors import UsageError
from psboot.spec.arguments import Assignment, parse_into


@contextlib.contextmanager
def importing_from(folder: str) -> Iterator[None]:
    # A check should leave no __pycache__ in the user's folder.
    sys.path.insert(0, folder)
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(folder)


def load(modules: Sequence[str], folders: Sequence[str]) -> None:
    """Import modules that define flags in absl's global FLAGS. Later folders are searched first."""
    with contextlib.ExitStack() as stack:
        for folder in (os.getcwd(), *folders):
            stack.enter_context(importing_from(folder))
        for module in modules:
            try:
                importlib.import_module(module)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code
                raise UsageError(
                    f"--flag_modules: importing {module!r} raised {type(error).__name__}: {error}. "
                    "Name modules as `import` would from this folder, as in my_flags or conf.flags."
                ) from None


def defined() -> list[str]:
    """Return the names that the trainer's modules define, less absl's own."""
    by_module = flags.FLAGS.flags_by_module_dict()
    own = (found for module, found in by_module.items() if not module.startswith("absl."))
    return list(dict.fromkeys(flag.name for found in own for flag in found))


def check(assignments: Sequence[Assignment], set_later: Collection[str]) -> None:
    """Parse the given flags, and run the validators that need none of `set_later`."""
    for assignment in assignments:
        parse_into(flags.FLAGS, assignment)
    flags.FLAGS.mark_as_parsed()
    for name in defined():
        for validator in flags.FLAGS[name].validators:
            if not any(needed in set_later for needed in validator.get_flags_names()):
                try:
                    validator.verify(flags.FLAGS)
                except Exception as error:  # noqa: BLE001 - the user's code
                    shown = validator.print_flags_with_values(flags.FLAGS)
                    raise UsageError(f"the trainer refuses {shown}: {error}") from None


def check_value(name: str, value: str) -> None:
    """Check one value of a sweep, if the trainer defines that flag."""
    if name in flags.FLAGS:
        try:
            flags.FLAGS[name].parser.parse(value)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"--sweep: the trainer's --{name} cannot be {value!r}: {error}"
            ) from None
