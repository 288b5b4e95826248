"""Specs as a robot reads them: from JSON, with NumPy alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

JsonSpecs = Mapping[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """An `ExtendedTensorSpec` in NumPy's terms. None is an unknown size; strings are objects."""

    shape: tuple[int | None, ...]
    dtype: np.dtype
    name: str | None = None
    is_optional: bool = False
    is_sequence: bool = False
    data_format: str | None = None

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        """The shape of one sample: `shape`, after the time axis if there is one."""
        return (None,) * self.is_sequence + self.shape

    def __str__(self) -> str:
        return describe(self.dtype, self.sample_shape)


def describe(dtype: np.dtype, shape: tuple[int | None, ...]) -> str:
    """Returns, for messages, the likes of `float32[?,7]`."""
    name = "string" if dtype.kind in "OSU" else dtype.name
    return f"{name}[{','.join('?' if size is None else str(size) for size in shape)}]"


def array_specs(specs: JsonSpecs) -> dict[str, ArraySpec]:
    """Reads what `specs_to_json` wrote."""
    return {
        key: ArraySpec(
            tuple(fields["shape"]),
            np.dtype(object if fields["dtype"] == "string" else fields["dtype"]),
            fields.get("name"),
            fields.get("is_optional", False),
            fields.get("is_sequence", False),
            fields.get("data_format"),
        )
        for key, fields in specs.items()
    }


def input_specs(specs: JsonSpecs, prefix: str = "") -> dict[str, ArraySpec]:
    """What a signature takes: the required specs, window masks, and each sequence's length."""
    inputs = {}
    for key, spec in array_specs(specs).items():
        if spec.is_optional and key.rpartition("/")[2] not in (HISTORY_MASK, CHUNK_MASK):
            continue
        inputs[prefix + key] = spec
        if spec.is_sequence:
            inputs[f"{prefix}{key}_length"] = ArraySpec((), np.dtype(np.int64), is_optional=True)
    return inputs


def made_up_batch(
    specs: Mapping[str, ArraySpec], size: int, seed: int = 0
) -> dict[str, np.ndarray]:
    """Inputs that any model should take: noise for floats and images, and zeros for indices."""
    generator = np.random.default_rng(seed)
    steps = 16  # Long enough for temporal convolutions.
    batch = {}
    for key, spec in specs.items():
        sizes = [4 if n is None else n for n in spec.shape]
        shape = (size, *[steps] * spec.is_sequence, *sizes)
        if spec.dtype.kind == "f":
            batch[key] = generator.uniform(0.1, 1, shape).astype(spec.dtype)
        elif spec.dtype.kind == "u" and len(spec.shape) >= 3:
            batch[key] = generator.integers(np.iinfo(spec.dtype).max, size=shape, dtype=spec.dtype)
        elif spec.dtype.kind == "O":
            batch[key] = np.full(shape, b"", object)
        else:
            is_length = key.endswith("_length") and key.removesuffix("_length") in specs
            batch[key] = np.full(shape, steps if is_length else spec.dtype == bool, spec.dtype)
    return batch
