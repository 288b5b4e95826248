"""A value of any Gymnasium space as flat arrays, with the specs that store them exactly."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from tensor2robot.data.encoding import infer_spec
from tensor2robot.errors import SpecError
from tensor2robot.policies.observations import leaves
from tensor2robot.specs.array_spec import ArraySpec

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)
_COUNTS = spaces.Discrete(1)
_EDGE_LINKS = spaces.Box(0, 1, (2,), np.int64)
_MOST_LISTED = 1024  # Larger arrays of integers are quicker to write and read as bytes.


class Column(NamedTuple):
    """One record key's spec and value at one step."""

    spec: ArraySpec
    value: Any


Columns = Iterator[tuple[str, Column]]


def columns(space: Any, value: Any, path: str) -> dict[str, Column]:
    """Returns the arrays that hold `value`, at `path` or under it. `space` may be None."""
    found = list(_one(space, value, path))
    if len(by_key := dict(found)) < len(found):
        raise SpecError(f"Two parts of the {path} have one path, in {[key for key, _ in found]}")
    return by_key


def _one(space: Any, value: Any, path: str) -> Columns:
    """Goes by the value where it can, since environments often stray from their spaces."""
    if isinstance(space, spaces.Sequence | spaces.Graph | spaces.OneOf):
        for key, (spec, rows) in _many(space, [value], path):
            is_single = key in {f"{path}/{end}" for end in _single_keys(space)}
            yield key, _leaf(None, rows[0]) if is_single else Column(spec, rows)
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            inner = space.get(key) if isinstance(space, spaces.Dict) else None
            yield from _one(inner, part, f"{path}/{key}")
    elif isinstance(value, tuple) and (not value or leaves(value) is not None):
        for index, part in enumerate(value):
            inner = space[index] if isinstance(space, spaces.Tuple) else None
            yield from _one(inner, part, f"{path}/{index}")
    elif value is not None:
        yield path, _leaf(space, value)


def _single_keys(space: spaces.Space[Any]) -> list[str]:
    """The keys that have one number for each value of a space whose values vary in size."""
    if isinstance(space, spaces.Graph):
        return ["nodes/count", "edges/count", "edge_links/count"]
    return ["index" if isinstance(space, spaces.OneOf) else "count"]


def _leaf(space: Any, value: Any) -> Column:
    spec = infer_spec("", value, "png").replace(name=None)
    if isinstance(space, _ARRAYS) and space.dtype is not None:
        array = np.asarray(value)
        if array.dtype.kind != "f" or space.dtype.kind == "f":
            is_picture = (
                spec.data_format and spec.shape == array.shape and spec.dtype == space.dtype
            )
            is_large = array.size > _MOST_LISTED and space.dtype.kind != "f"
            data_format = "png" if is_picture else "zlib" if is_large else None
            spec = ArraySpec(array.shape, space.dtype, data_format=data_format)
    return Column(spec, value)


def _many(space: spaces.Space[Any], values: Sequence[Any], path: str) -> Columns:
    """Any number of values, one after another along axis 0."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            parts: Any = space
            yield from _many(parts[key], [value[key] for value in values], f"{path}/{key}")
    elif isinstance(space, spaces.Sequence):
        if space.stack:
            values = [list(iterate(space.stacked_feature_space, value)) for value in values]
        yield from _lists(space.feature_space, values, path)
    elif isinstance(space, spaces.Graph):
        edges = [("edges", space.edge_space), ("edge_links", _EDGE_LINKS)]
        for name, inner in [("nodes", space.node_space), *(edges if space.edge_space else ())]:
            lists = [() if (x := getattr(value, name)) is None else x for value in values]
            yield from _lists(inner, lists, f"{path}/{name}")
    elif isinstance(space, spaces.OneOf):
        yield from _many(_COUNTS, [index for index, _ in values], f"{path}/index")
        for index, inner in enumerate(space.spaces):
            yield from _many(inner, [x for i, x in values if i == index], f"{path}/{index}")
    elif isinstance(space, spaces.Text):
        yield path, Column(ArraySpec((None,), np.dtype(object)), list(values))
    elif not isinstance(space, _ARRAYS) or space.dtype is None:
        raise SpecError(f"{path}: cannot record a varying number of {space}")
    elif all(shape := space.shape or ()):
        rows = np.array(values, space.dtype).reshape(-1, *shape)
        yield path, Column(ArraySpec((None, *shape), space.dtype), rows)


def _lists(space: Any, lists: Sequence[Sequence[Any]], path: str) -> Columns:
    yield from _many(_COUNTS, [len(items) for items in lists], f"{path}/count")
    yield from _many(space, [item for items in lists for item in items], f"{path}/items")
