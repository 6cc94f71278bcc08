"""Typed dataclasses to and from JSON, for the wire and for the run folder."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
_ENCODER = json.JSONEncoder(default=vars, separators=(",", ":"))


def encode(value: object, **extra: object) -> bytes:
    """Return one line of JSON: the dataclass's fields, its name as "type", and `extra`."""
    return _ENCODER.encode({**extra, "type": type(value).__name__, **vars(value)}).encode()


def by_name(union: object) -> dict[str, Any]:
    """Index the members of a union of dataclasses for `decode`."""
    return {member.__name__: member for member in typing.get_args(union)}


def decode(data: object, kinds: Mapping[str, type[T]]) -> T:
    """Build the dataclass that parsed JSON names. Raises ValueError if it is none of `kinds`."""
    name = data.get("type") if isinstance(data, dict) else None
    if not isinstance(name, str) or name not in kinds:
        raise ValueError("unknown message type")
    return build(kinds[name], data)


def build(kind: type[T], data: object) -> T:
    """Check parsed JSON against a dataclass. Unknown keys are skipped, so formats can grow."""
    try:
        return typing.cast("T", _converter(kind)(data))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"not a valid {kind.__name__}: {error}") from None


def _converter(kind: Any) -> Callable[[Any], Any]:
    return _cached_converter(kind)


@functools.cache
def _cached_converter(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {field.name: _converter(field.type) for field in dataclasses.fields(kind)}
        return lambda data: kind(**{k: fields[k](v) for k, v in data.items() if k in fields})
    if origin in (types.UnionType, typing.Union):
        present = _converter(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        item = _converter(arguments[0])
        return lambda values: tuple(map(item, _expect(list, values)))
    if origin is dict:
        item = _converter(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin is typing.Literal:
        return functools.partial(_expect, str)
    return functools.partial(_expect, (int, float) if kind is float else kind)


def _expect(kind: Any, value: object) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"unexpected {type(value).__name__}")
    return value
