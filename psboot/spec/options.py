"""Defines `Option`, and collects the options that annotate a struct's fields."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from psboot.spec.value_types import Kind


class Option(msgspec.Struct, frozen=True):
    """Annotates a field to make it a flag, an API keyword, a Hydra field and a row in the docs."""

    kind: Kind
    help: str
    # The real default depends on other options or on the site, and `default` is a placeholder.
    is_derived: bool = False
    # The letter of its short flag, such as N.
    short: str = ""
    # `options_of` fills these in from the annotated field.
    name: str = ""
    default: Any = None


@functools.cache
def options_of(struct: type[msgspec.Struct]) -> Mapping[str, Option]:
    """Return the options that a struct's fields declare, by name."""
    options = {}
    for field in msgspec.structs.fields(struct):
        for option in getattr(field.type, "__metadata__", ()):
            default = None if field.required else field.default
            options[field.name] = msgspec.structs.replace(option, name=field.name, default=default)
    return options
