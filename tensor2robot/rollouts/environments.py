"""Making environments from gin, and storing the values of their spaces."""

import copy
import importlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import iterate

from tensor2robot.data.encoding import infer_spec
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.policies import Policy
from tensor2robot.policies.mapping import leaves
from tensor2robot.specs.array_spec import ArraySpec

_log = logging.getLogger(__name__)

for _wrapper in list(vars(gymnasium.wrappers).values()):
    if isinstance(_wrapper, type) and issubclass(_wrapper, gymnasium.Wrapper):
        gin.external_configurable(_wrapper, module="gymnasium.wrappers")


@gin.configurable
def make_env(
    env: str | gymnasium.Env | Callable[..., gymnasium.Env],
    wrappers: Sequence[Callable[[gymnasium.Env], gymnasium.Env]] = (),
    **kwargs: Any,
) -> gymnasium.Env:
    """Returns an environment inside its wrappers. Gin knows all of Gymnasium's by name.

    Args:
      env: A Gymnasium id, "module:Class", a class or an instance. An id renders to arrays if it
        can, unless `render_mode` is given.
      wrappers: Innermost first, such as `[@TimeLimit, @AddRenderObservation]`.
      **kwargs: For `gymnasium.make`, or for the class.

    Raises:
      ConfigError: If `env` names nothing, or does not give one environment.
    """
    if isinstance(env, str):
        made = _from_name(env, kwargs)
    elif callable(env):
        made = env(**kwargs)
    elif kwargs:
        raise ConfigError(f"make_env: {env} is made already, so it cannot take {sorted(kwargs)}")
    else:
        made = env
    check_env(made)
    for wrapper in wrappers:
        made = wrapper(made)
    return made


def _from_name(name: str, kwargs: dict[str, Any]) -> Any:
    module, _, attribute = name.rpartition(":")
    try:
        if module and (create := getattr(importlib.import_module(module), attribute, None)):
            return create(**kwargs)
        try:
            return gymnasium.make(name, **{"render_mode": "rgb_array", **kwargs})
        except (TypeError, gymnasium.error.Error) as error:
            if "render_mode" not in str(error) or "render_mode" in kwargs:
                raise
        return gymnasium.make(name, **kwargs)
    except (ImportError, gymnasium.error.Error) as error:
        raise ConfigError(f"Cannot make the environment {name!r}: {error}") from error


def check_env(env: Any) -> None:
    """Raises unless `env` is one environment, made already."""
    is_one = not isinstance(env, type | gymnasium.vector.VectorEnv)
    if not (is_one and hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(
            f"Expected one Gymnasium environment, found {env!r}. In gin, call it: @make_env()"
        )


def method_of(env: Any, name: str) -> Any:
    """An environment's attribute, however deep inside wrappers it is, or None."""
    while not hasattr(env, name) and isinstance(env, gymnasium.Wrapper):
        env = env.env
    return getattr(env, name, None)


def seed_env(env: Any, seed: int) -> None:
    """Makes the next `reset(seed=seed)` repeatable, or warns that it is not."""

    def reseed() -> None:
        if callable(own_way := method_of(env, "seed")):  # As in the older Gym, and in Meta-World.
            own_way(seed)

    starts = []
    for _ in range(2):
        reseed()
        start = env.reset(seed=seed)
        starts.append(copy.deepcopy(start[0] if isinstance(start, tuple) else start))
    reseed()
    if not data_equivalence(*starts):
        _log.warning(
            "%s ignores its seed: two resets with one seed gave different observations, so this "
            "run cannot be repeated. Its reset should call super().reset(seed=seed), and draw from "
            "self.np_random.",
            env,
        )


@gin.configurable
class DemonstrationPolicy(Policy):
    """Acts as `env.get_demonstration()` says. An action of None ends the episode.

    Args:
      env: It, or an environment that it wraps, has that method.

    Raises:
      ConfigError: If none has.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__()
        self._demonstrate = method_of(env, "get_demonstration")
        if self._demonstrate is None:
            raise ConfigError(
                f"{env} has no expert: expected a method get_demonstration() that returns the "
                "action for the present state"
            )

    def SelectAction(self, state: Any, context: Any = None, timestep: int | None = None) -> Any:
        return self._demonstrate()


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
