"""Describes an object by its constructor's arguments, as JSON, and compares such descriptions.

An object becomes a dict of its arguments, with its class's name under `KIND`. What cannot be
described is `UNKNOWN`, which agrees with anything.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from tensor2robot._internal.text import Verbatim, shorten_list

KIND = "@"
UNKNOWN = {KIND: None}
_NOT_SET = Verbatim("not set")

# "fixed" leaves out what may change, and "given" leaves out defaults as well.
Which = Literal["all", "fixed", "given"]

# These are described by what they make: the preprocessor, the specs and the optimizer.
_DESCRIBED_ELSEWHERE = frozenset(
    {"preprocessor_cls", "feature_spec", "label_spec", "create_optimizer_fn"}
    | {"model_feature_specification_fn", "model_label_specification_fn"}
)
_ALWAYS_ADJUSTABLE = ("name", "trainable", "dropout", "dropout_rate", "verbose")
_PLACES = ("_dir", "_file", "_folder", "_path")
# Keras 2 and 3 agree on these. Other arguments of theirs shape a variable or only affect training.
_KERAS_ARGUMENTS = ("activation", "dilation_rate", "epsilon", "padding", "pool_size", "strides")
_MAX_LISTED_VALUES = 32
_MAX_ITEMS = 4096


class Recorded:
    """Remembers its constructor's arguments, whether Python or gin gave them.

    Attributes:
      adjustable_settings: The arguments that may differ from those that a checkpoint was trained
        with. A subclass lists only its own.
    """

    adjustable_settings: tuple[str, ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(vars(cls)["__init__"])  # type: ignore[method-assign]


def _recording(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)

    @functools.wraps(init)
    def record(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        # A base class's constructor has returned already, with what gin bound for that class.
        recorded = vars(self).setdefault("_recorded_arguments", {})
        for name, value in list(bound.arguments.items())[1:]:
            is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            if is_keywords:
                recorded.update(value | recorded)
            elif value is not None or name not in recorded:
                recorded[name] = value

    record.__signature__ = signature  # type: ignore[attr-defined]  # Gin ignores `__wrapped__`.
    return record


def describe(value: Any, which: Which = "all", parents: tuple[int, ...] = ()) -> Any:
    """Any value as JSON data. A Keras layer inside it is only named: see `describe_layer`."""
    import numpy as np  # Here, so that `t2r --help` does not wait for it.

    def inner(item: Any) -> Any:
        return describe(item, which, (*parents, id(value)))

    if isinstance(value, np.ndarray) and value.size > _MAX_LISTED_VALUES:
        sample = value.flat[:: 1 + value.size // _MAX_ITEMS]  # It may be a whole data set.
        digest = hashlib.sha256(repr(sample.tolist()).encode()).hexdigest()
        return f"{list(value.shape)} values with the digest {digest[:12]}"
    if isinstance(value, np.ndarray | np.generic):
        return inner(value.tolist())
    if isinstance(value, enum.Enum):
        return inner(value.value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value) if which == "all" else UNKNOWN
    if id(value) in parents:
        return UNKNOWN
    if isinstance(value, Mapping | list | tuple | range) and len(value) > _MAX_ITEMS:
        return f"{len(value)} items"
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range | set | frozenset):
        items = [inner(item) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, type | functools.partial) or inspect.isroutine(value):
        name, arguments = _call_of(value)
        return {KIND: name, **{k: inner(v) for k, v in arguments.items()}}
    if hasattr(value, "trainable_weights"):
        return {KIND: type(value).__name__}
    if not hasattr(value, "__dict__") or hasattr(value, "numpy"):  # A variable's value changes.
        return UNKNOWN
    arguments = _arguments(value, which)
    return {KIND: type(value).__name__, **{k: inner(v) for k, v in arguments.items()}}


def describe_layer(layer: Any, which: Which = "all") -> dict[str, Any]:
    """A built Keras layer's own settings."""
    arguments = _arguments(layer, which)
    if _is_keras(type(layer)):
        arguments = {name: arguments[name] for name in _KERAS_ARGUMENTS if name in arguments}
    return {KIND: None, **{name: describe(value, which) for name, value in arguments.items()}}


def _is_keras(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("keras", "tf_keras")


def _arguments(target: Any, which: Which) -> dict[str, Any]:
    """Those recorded, or else the attributes that are named like them; and the parts it made."""
    classes, attributes = type(target).__mro__, vars(target)
    own = [cls for cls in classes[:-1] if _is_keras(cls) == _is_keras(type(target))]
    defaults = {name: default for cls in own for name, default in _parameters(cls).items()}
    found = {n: attributes[key] for n in defaults for key in (n, f"_{n}") if key in attributes}
    found |= attributes.get("_recorded_arguments", {})
    found |= {key.lstrip("_"): v for key, v in attributes.items() if isinstance(v, Recorded)}
    skipped = set(_DESCRIBED_ELSEWHERE)
    if which != "all":
        skipped.update(_ALWAYS_ADJUSTABLE, (name for name in found if name.endswith(_PLACES)))
        skipped.update(*(vars(cls).get("adjustable_settings", ()) for cls in classes))
    if which == "given":
        skipped.update(n for n in found if n in defaults and found[n] is defaults[n])
    return {name: value for name, value in found.items() if name not in skipped}


@functools.lru_cache(maxsize=1024)
def _parameters(cls: type) -> dict[str, Any]:
    init = vars(cls).get("__init__")
    listed = list(inspect.signature(init).parameters.values()) if inspect.isfunction(init) else []
    return {
        p.name: p.default for p in listed[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }


def _call_of(function: Any) -> tuple[str | None, dict[str, Any]]:
    """A function's name and the values that it will be called with, from Python or from gin."""
    import gin

    if isinstance(function, functools.partial):
        name, arguments = _call_of(function.func)
        return name, arguments | function.keywords | {"args": function.args}
    name = getattr(function, "__name__", "<lambda>")
    name = {"<lambda>": None, "swish": "silu"}.get(name, name)  # Keras 3 renamed the second.
    if not inspect.isfunction(function) or name == "silu":
        return name, {}
    arguments = {key: p.default for key, p in inspect.signature(function).parameters.items()}
    arguments |= _closure(plain := inspect.unwrap(function))
    scope = _closure(function).get("scope_components")  # Gin's wrapper for `@scope/name` has it.
    with contextlib.suppress(ValueError), gin.config_scope(scope or gin.current_scope()):
        arguments |= gin.get_bindings(plain, resolve_references=False)
    return name, {k: v for k, v in arguments.items() if isinstance(v, numbers.Real | str | tuple)}


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            found[function.__code__.co_freevars[index]] = cell.cell_contents
    return found


def _is_object(description: Any) -> bool:
    """Whether a description is of an object or a function, and not of plain data."""
    return isinstance(description, dict) and KIND in description


def _differences(ours: Any, theirs: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the path and both values wherever two descriptions disagree."""
    prefix = f"{path}." if path else ""
    if _is_object(ours) and _is_object(theirs):
        if ours[KIND] and theirs[KIND] and ours[KIND] != theirs[KIND]:
            yield path or "class", ours, theirs
            return
        # An argument that only one side has is no disagreement, since classes gain parameters.
        for key in ours:
            if key in theirs and key != KIND:
                yield from _differences(ours[key], theirs[key], prefix + key)
    elif all(isinstance(side, dict) and not _is_object(side) for side in (ours, theirs)):
        for key in theirs | ours:
            if key in ours and key in theirs:
                yield from _differences(ours[key], theirs[key], prefix + key)
            else:
                yield prefix + key, ours.get(key, _NOT_SET), theirs.get(key, _NOT_SET)
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, (our_item, their_item) in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(our_item, their_item, f"{path}[{index}]")
    elif UNKNOWN not in (ours, theirs):
        are_numbers = isinstance(ours, int | float) and isinstance(theirs, int | float)
        is_rounded = are_numbers and isinstance(ours + theirs, float)  # As a float32 would be.
        is_same = math.isclose(ours, theirs, rel_tol=1e-6) if is_rounded else ours == theirs
        if not is_same:
            yield path, ours, theirs


def find_changes(ours: Any, stored: Any, was: str = "trained with") -> dict[str, str]:
    """The one check of whether settings are the same: each change in words, by its path.

    >>> find_changes({"rate": 0.2, "size": 8}, {"rate": 0.1, "size": 8})
    {'rate': 'trained with 0.1, now 0.2'}
    """
    paths: dict[tuple[str, str], str] = {}
    for path, new, old in sorted(_differences(ours, stored), key=lambda item: item[0].count(".")):
        # An argument that is handed down to a part changes at both paths. The shorter is given.
        paths.setdefault((path.rpartition(".")[2], f"{was} {show(old)}, now {show(new)}"), path)
    return {path: text for (_, text), path in paths.items()}


def format_changes(changes: Mapping[str, str]) -> str:
    """An indented line for each of the first few changes."""
    return "  " + shorten_list((f"{path}: {text}" for path, text in changes.items()), 8, "\n  ")


def flatten(description: Any, path: str = "") -> dict[str, Any]:
    """A description's values by dotted path. An object's own path has its class's name."""
    if not isinstance(description, dict):
        return {path: description}
    flat = {path or "class": {KIND: description[KIND]}} if description.get(KIND) else {}
    for key, value in description.items():
        if key != KIND:
            flat |= flatten(value, f"{path}.{key}" if path else key)
    return flat


def show(description: Any) -> str:
    """A description in a few characters."""
    if _is_object(description):
        return description[KIND] or "a function"
    if isinstance(description, list):
        return f"[{', '.join(map(show, description))}]"
    if isinstance(description, dict):
        return f"{{{', '.join(f'{key}: {show(value)}' for key, value in description.items())}}}"
    return f"{description:.7g}" if isinstance(description, float) else repr(description)
