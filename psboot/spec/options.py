"""What an option is, and how it is read off the struct that declares it."""

import functools
import typing
from collections.abc import Mapping
from typing import Any

import msgspec

from psboot.spec.value_types import Kind


class Option(msgspec.Struct, frozen=True):
    """A flag, an API keyword, a Hydra field and a row of the manual. It annotates a field."""

    kind: Kind
    help: str
    # Its default is worked out from other options or from the site, and `default` is a stand-in.
    is_derived: bool = False
    # A letter that stands for it.
    short: str = ""
    # These come from the field.
    name: str = ""
    default: Any = None


@functools.cache
def options_of(struct: type[msgspec.Struct]) -> Mapping[str, Option]:
    """Return the options that a struct's fields declare, by name."""
    hints = typing.get_type_hints(struct, include_extras=True)
    options = {}
    for field in msgspec.structs.fields(struct):
        for option in getattr(hints[field.name], "__metadata__", ()):
            default = None if field.required else field.default
            options[field.name] = msgspec.structs.replace(option, name=field.name, default=default)
    return options
