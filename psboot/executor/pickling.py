"""Turns calls and their outcomes into bytes and back. No other module of psboot unpickles."""

import contextlib
import io
import pickle
import types
import weakref
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import cloudpickle

from psboot.base.errors import Refused
from psboot.executor.callers_script import is_named_in_script

# The largest pickle of a call or of a result. The agents hold it in memory on its way.
MAX_BYTES = 256 * 1024 * 1024
# The classes that this process has pickled whole, since no other could import them.
_sent_classes: weakref.WeakSet[type] = weakref.WeakSet()


class RemoteTraceback(Exception):  # noqa: N818 - it is only ever the cause of an error
    """The text of an exception's traceback in the worker."""


def _reduce_code(code: types.CodeType) -> tuple[object, ...]:
    make, arguments = cloudpickle.Pickler.dispatch_table[types.CodeType](code)
    return _code_in_file, (code.co_filename, make, arguments)


def _code_in_file(
    path: str, make: Callable[..., types.CodeType], arguments: tuple[object, ...]
) -> types.CodeType:
    return make(*arguments).replace(co_filename=path)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name of a function's file, which cloudpickle may drop and a traceback needs."""

    dispatch_table = ChainMap({types.CodeType: _reduce_code}, cloudpickle.Pickler.dispatch_table)  # noqa: RUF012

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # The script's functions and classes among what has been pickled.
        self.script_names: dict[str, object] = {}

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            _sent_classes.add(value)
        if is_named_in_script(value):
            self.script_names[value.__name__] = value  # type: ignore[attr-defined]
        return reduced


class _OutcomeUnpickler(pickle.Unpickler):
    """Leaves the caller's classes alone, which cloudpickle would fill with a worker's copies."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return lambda kind, state: kind if kind in _sent_classes else found(kind, state)
        return found


def dump(value: object, what: str) -> bytes:
    """Pickle a value. Raises Refused if it is too large, or whatever pickling it raises."""
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.dump(value)
    if pickler.script_names:  # This second pickle only refers to objects of the first.
        pickler.dump(pickler.script_names.copy())
    data = buffer.getvalue()
    if len(data) > MAX_BYTES:
        raise Refused(
            f"{what} takes {-(-len(data) // 2**20):,} MiB when pickled, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Save the data to a file, and pass its path."
        )
    return data


def load(data: bytes | bytearray) -> Any:
    return pickle.loads(data)  # noqa: S301 - only the run's owner can send it


def load_with_names(data: bytes) -> tuple[Any, dict[str, object]]:
    """Return a value, and by name the functions and classes of the caller's script that it uses."""
    unpickler = pickle.Unpickler(file := io.BytesIO(data))  # noqa: S301 - as in `load`
    value = unpickler.load()
    return value, unpickler.load() if file.tell() < len(data) else {}


def dump_result(value: object) -> bytes:
    return dump((value, None), "the result")


def dump_error(error: BaseException, where: str) -> bytes:
    import traceback

    text = f"in {where}\n{''.join(traceback.format_exception(error)).rstrip()}"
    # The error is pickled apart, so that its traceback arrives even if the caller lacks its class.
    return dump((_pickled_error(error), text), "the exception")


def load_outcome(data: bytes) -> tuple[Any, BaseException | None]:
    """Return a call's result, or else its exception, or the one that unpickling raises."""
    text = None
    try:
        value, text = _OutcomeUnpickler(io.BytesIO(data)).load()
        if text is None:
            return value, None
        error: BaseException = _OutcomeUnpickler(io.BytesIO(value)).load()
    except Exception as unpickling_error:  # noqa: BLE001 - it goes to the call's future
        error = unpickling_error
    if text:
        _set(error, "__cause__", RemoteTraceback(text))
    return None, error


def _pickled_error(error: BaseException) -> bytes:
    """Pickle an exception in the first way that keeps its class and its message."""
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    if isinstance(error, OSError):  # It keeps these apart from its other attributes.
        names = ("errno", "strerror", "filename")
        attributes |= {name: value for name in names if (value := getattr(error, name))}
    arguments = tuple(value if _can_pickle(value) else repr(value) for value in error.args)
    with contextlib.suppress(Exception):
        data = dump(error, "the exception")
        # Pickle calls the class with `args`, which a custom __init__ may take for something else.
        if str(load(data)) == str(error):
            return data
    with contextlib.suppress(Exception):
        load(data := dump(_ErrorParts(type(error), arguments, attributes), "the exception"))
        return data
    stand_in = RuntimeError(f"the call raised {type(error).__name__}, which cannot be pickled")
    return dump(stand_in, "the exception")


def _can_pickle(value: object) -> bool:
    with contextlib.suppress(Exception):
        return bool(dump(value, "the value"))
    return False


class _ErrorParts:
    """Unpickles as an exception whose __init__ has not been called."""

    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return _error_from, self._parts


def _error_from(
    kind: type[BaseException], arguments: tuple[object, ...], attributes: dict[str, object]
) -> BaseException:
    error = kind.__new__(kind)
    for name, value in {"args": arguments, **attributes}.items():
        _set(error, name, value)
    return error


def _set(error: BaseException, name: str, value: object) -> None:
    """Set an attribute, even of an exception that is a frozen dataclass."""
    BaseException.__setattr__(error, name, value)
