"""Checks on what goes into a model and what comes out. They run in every control step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.errors import ConfigError, NonFiniteError, SpecError, did_you_mean
from tensor2robot.export.arrays import Arrays, batch_size, full_lengths, length_keys
from tensor2robot.export.manifest import SERVING, Manifest
from tensor2robot.specs.array_spec import ArraySpec, to_array
from tensor2robot.specs.description import Camera
from tensor2robot.specs.keys import CONDITION_MASK, NOISE


def is_finite(array: np.ndarray) -> bool:
    # Counting takes half the time of `all()` on small arrays.
    return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size


def check_finite(arrays: Mapping[str, np.ndarray], what: str, advice: str = "") -> None:
    """Raises `NonFiniteError`, naming the first value that is NaN or infinite."""
    for key, array in arrays.items():
        if not is_finite(array):
            index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
            raise NonFiniteError(
                f"{what} {key!r}: expected finite values, found {array[index]} at {list(index)}."
                + advice
            )


def one_sample(outputs: Arrays) -> Arrays:
    """The outputs for a batch of one, without its axis."""
    return {key: v[0, ...] if v.shape[:1] == (1,) else v for key, v in outputs.items()}


def flatten(nested: Any, what: str, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts and named tuples, by path. None is no leaf."""
    if hasattr(nested, "_asdict"):
        nested = nested._asdict()
    if not isinstance(nested, Mapping):
        raise SpecError(f"{what}: expected a dict of arrays, found {type(nested).__name__}")
    leaves = {}
    for key, value in nested.items():
        if isinstance(value, Mapping) or hasattr(value, "_asdict"):
            leaves.update(flatten(value, what, f"{prefix}{key}/"))
        elif value is not None:
            leaves[f"{prefix}{key}"] = value
    return leaves


class InputChecker:
    """Turns a caller's values into the batch that a signature takes, or says all that is wrong."""

    def __init__(
        self,
        specs: Mapping[str, ArraySpec],
        what: str,
        rows: str = "batch size",
        cameras: Mapping[str, Camera] | None = None,
    ) -> None:
        self.specs, self._what, self._rows, self._cameras = specs, what, rows, cameras or {}
        self._plan = [(key, spec.dtype, spec.sample_shape) for key, spec in specs.items()]
        self._lengths = length_keys(specs)
        is_numeric = all(spec.dtype.kind != "O" for spec in specs.values())
        self._has_short_way = is_numeric and not any(c.turn for c in self._cameras.values())

    def __call__(self, values: Any) -> tuple[Arrays, bool]:
        """Returns the batch, and whether `values` was one sample with no batch axis."""
        if self._has_short_way and isinstance(values, dict) and (found := self._as_given(values)):
            return found
        return self._convert(flatten(values, self._what))

    def _as_given(self, values: dict[str, Any]) -> tuple[Arrays, bool] | None:
        """The short way, for arrays that have their specs' dtypes and shapes already."""
        batch, leading = {}, None
        for key, dtype, shape in self._plan:
            value = values.get(key)
            if type(value) is not np.ndarray or value.dtype != dtype or not is_finite(value):
                return None
            if leading is None:
                leading = () if value.ndim == len(shape) else value.shape[:1]
            if value.shape != leading + shape:
                return None
            batch[key] = value if leading else value[None]
        return batch, not leading

    def _advice(self, extras: list[str]) -> list[str]:
        return []

    def _convert_value(self, key: str, value: Any) -> np.ndarray:
        spec, camera = self.specs[key], self._cameras.get(key)
        if camera is not None:
            value = to_array(value)
            if value.shape[-3:-1] == camera.size:
                value = camera.prepare(value, [side or 0 for side in spec.shape[-3:-1]])
            elif value.shape[-3:-1] != spec.shape[-3:-1]:
                raise SpecError(
                    f"expected the camera's own frames of {list(camera.size)}, or {spec} resized "
                    f"as the training data was; found the shape {list(value.shape)}"
                )
        array = spec.convert(value, leading_axes=(0, 1))
        if spec.is_depth and not is_finite(array):
            is_reading = np.isfinite(array)
            if is_reading.any((-3, -2, -1)).all():  # A frame that is all holes is a dead camera.
                return np.where(is_reading, array, array.dtype.type(0))
        return array

    def _convert(self, values: dict[str, Any]) -> tuple[Arrays, bool]:
        arrays, problems = {}, []
        extras = [key for key in values if key not in self.specs]
        for key, spec in self.specs.items():
            if key in values:
                try:
                    arrays[key] = self._convert_value(key, values[key])
                except SpecError as mismatch:
                    problems.append(f"{key}: {mismatch}")
            elif key not in self._lengths:
                problems.append(f"{key}: missing; expected {spec}.{_hint(key, spec, extras)}")
        leading = {
            k: v.shape[: v.ndim - len(self.specs[k].sample_shape)] for k, v in arrays.items()
        }
        if len(set(leading.values())) > 1:
            sizes = ", ".join(f"{key} has {n[0] if n else 'none'}" for key, n in leading.items())
            problems.append(f"expected one {self._rows}, or no batch axis at all; {sizes}")
        if problems:
            lines = [f"{self._what} do not match the specs:", *problems, *self._advice(extras)]
            raise SpecError("\n  ".join(lines))
        check_finite(arrays, "Input")
        is_single = () in leading.values()
        batch = {key: array[None] for key, array in arrays.items()} if is_single else arrays
        for key, sequence in self._lengths.items():
            full = full_lengths(batch[sequence], self.specs[key])
            lengths = batch.setdefault(key, full)
            if lengths.shape != full.shape or ((lengths < 0) | (lengths > full)).any():
                raise SpecError(f"{key}: expected up to {full.tolist()}, found {lengths.tolist()}")
        return batch, is_single


class TaskChecker(InputChecker):
    """For batches of tasks, in which demonstrations that differ in number would broadcast."""

    def __call__(self, values: Any) -> tuple[Arrays, bool]:
        values = flatten(values, self._what)
        if CONDITION_MASK in values and not np.all(values[CONDITION_MASK]):
            raise SpecError(
                "An export takes no condition/mask. Pass each task without its padding."
            )
        batch, is_single = super().__call__(values)
        for side in ("condition/", "inference/"):
            counts = {k: v.shape[1] for k, v in batch.items() if k.startswith(side) and v.ndim > 1}
            if len(set(counts.values())) > 1:
                raise SpecError(f"{self._what}: expected one number of samples, found {counts}")
        return batch, is_single

    def _advice(self, extras: list[str]) -> list[str]:
        if not any(key.endswith(f"/{extra}") for key in self.specs for extra in extras):
            return []
        return [
            "This model adapts. To predict from plain samples, call predictor.adapt(...) first."
        ]


class FeatureReader:
    """Makes the batch that `predict` runs, on this machine or on a server."""

    def __init__(self, manifest: Manifest, cameras: Mapping[str, Camera]) -> None:
        specs = manifest.inputs(SERVING)
        checker = TaskChecker if manifest.takes_tasks else InputChecker
        self._check = self._check_with_noise = checker(specs, "The features", cameras=cameras)
        self._noise_shape = () if manifest.takes_tasks else tuple(manifest.noise_shape or ())
        if self._noise_shape:
            specs = specs | {NOISE: ArraySpec(self._noise_shape, np.dtype(np.float32))}
            self._check_with_noise = InputChecker(specs, "The features", cameras=cameras)

    def __call__(self, features: Any, random: np.random.Generator) -> tuple[Arrays, bool]:
        """Returns the batch, with any noise drawn, and whether `features` was one sample."""
        if isinstance(features, Mapping) and NOISE in features:
            return self._check_with_noise(features)
        batch, is_single = self._check(features)
        return self.add_noise(batch, random), is_single

    def add_noise(self, batch: Arrays, random: np.random.Generator) -> Arrays:
        """Adds the standard normals of a model that samples its actions."""
        if not self._noise_shape:
            return batch
        shape = (batch_size(batch), *self._noise_shape)
        return batch | {NOISE: random.standard_normal(shape, np.float32)}


def create_generator(seed: int | None) -> np.random.Generator:
    """NumPy's generator, or a `ConfigError` if `seed` cannot seed it."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"seed: expected None, or 0 or more, found {seed!r}") from error


def _hint(key: str, spec: ArraySpec, extras: list[str]) -> str:
    if spec.name and any(extra.endswith(spec.name) for extra in extras):
        return f" {spec.name!r} is its key in records; here it is {key!r}."
    return did_you_mean(key, extras)
