"""Converts structs to and from JSON, for the network and for the run folder.

msgspec checks the types. The text goes through `json`, which can carry a file name that is not
UTF-8. Unknown keys are skipped, so that formats can grow.
"""

import functools
import json
import types
from typing import Any

import msgspec


class Tagged(msgspec.Struct, tag=True):
    """A struct that is encoded with its class name as "type", so that it can be part of a union."""


class Bulk(Tagged):
    """A struct of bytes, numbers and valid text, which msgspec can encode five times as fast."""


def encode(value: object, **extra: object) -> bytes:
    """Return a struct as one line of JSON, after the keys in `extra`."""
    if isinstance(value, Bulk) and not extra:
        return msgspec.json.encode(value)
    return json.dumps(extra | msgspec.to_builtins(value), separators=(",", ":")).encode()


def decode(text: bytes | str, kind: Any) -> Any:
    """Read JSON as a struct or a union of structs. Raises ValueError."""
    return convert(parse(text), kind)


def parse(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def convert(data: object, kind: Any) -> Any:
    try:
        if isinstance(kind, types.UnionType):
            return msgspec.convert([data], _wrapper_struct(kind)).value
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


@functools.cache
def _wrapper_struct(union: types.UnionType) -> Any:
    """Return a struct with one field. msgspec caches type information for structs, not unions."""
    return msgspec.defstruct("Holder", [("value", union)], array_like=True)
