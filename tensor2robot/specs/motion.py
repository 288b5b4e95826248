"""Arithmetic on vectors that respects what their columns mean. It needs NumPy alone."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tensor2robot.errors import SpecError
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import QUATERNIONS, Description, Part, Range, slice_parts
from tensor2robot.specs.keys import NOISE
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK

Arrays = Mapping[str, np.ndarray]
_MAX_COLUMNS = 512  # A longer vector is an embedding or a scan, and no robot's state.
FEW_LEVELS = 3  # An encoder at rest flickers between as many readings.


def align(values: np.ndarray, reference: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    """Spells each angle and rotation of [..., columns] `values` as near to `reference` as it can.

    >>> align(np.array([-179.0]), np.array([178.0]), [Part(1, "angle", "deg")])
    array([181.])
    """
    if not has_rotations(parts):
        return values
    result = np.array(np.broadcast_to(values, np.broadcast(values, reference).shape), np.float64)
    for part, columns in slice_parts(parts):
        own, near = result[..., columns], np.asarray(reference)[..., columns]
        if part.kind in QUATERNIONS:
            own *= np.where(np.sum(own * near, -1, keepdims=True) < 0, -1, 1)
        elif part.kind == "angle" and part.control != "change":
            own -= part.turn * np.round((own - near) / part.turn)
        elif part.kind == "rotation_vector" and part.control != "change":
            axis = own / np.maximum(np.linalg.norm(own, axis=-1, keepdims=True), 1e-12)
            turns = np.round(np.sum((own - near) * axis, -1, keepdims=True) / part.turn)
            own -= part.turn * turns * axis
    return result.astype(values.dtype) if values.dtype.kind == "f" else result


def has_rotations(parts: Sequence[Part]) -> bool:
    """Whether one pose has several spellings."""
    return any(part.kind not in ("vector", "binary") for part in parts)


def mix(actions: Sequence[np.ndarray], weights: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    """The weighted mean of actions. Rotations go the short way, and a gripper is never between."""
    stacked = align(np.stack(actions), actions[0], parts)
    mean = np.average(stacked, 0, weights)
    for part, columns in slice_parts(parts):
        if part.kind == "binary":
            values = stacked[..., columns]
            nearest = np.abs(values - mean[..., columns]).argmin(0)
            mean[..., columns] = np.take_along_axis(values, nearest[None], 0)[0]
    return normalize_quaternions(mean, parts)


def normalize_quaternions(values: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    """Scales each quaternion to length 1, in place."""
    for part, columns in slice_parts(parts):
        if part.kind in QUATERNIONS:
            length = np.linalg.norm(values[..., columns], axis=-1, keepdims=True)
            values[..., columns] /= np.maximum(length, 1e-12)
    return values


def check_rotations(
    key: str, values: np.ndarray, parts: Sequence[Part], error: type[Exception] = SpecError
) -> None:
    """Raises for a quaternion that is no rotation."""
    for part, columns in slice_parts(parts):
        if part.kind in QUATERNIONS:
            lengths = np.linalg.norm(values[..., columns], axis=-1)
            if (wrong := lengths[np.abs(lengths - 1) > 0.1]).size:
                raise error(
                    f"{key!r}: expected quaternions of length 1 in the columns {columns.start} to "
                    f"{columns.stop - 1}, found one of {wrong[0]:.3g}. Check the sensor, and the "
                    "kind and the place of that part."
                )


def find_pose(parts: Sequence[Part], observations: Arrays) -> np.ndarray:
    """The present value of each column that is a target, and NaN for the other columns."""
    leading = next((value.shape[:-1] for value in observations.values()), ())
    pose = np.full((*leading, sum(part.size for part in parts)), np.nan)
    for part, columns in slice_parts(parts):
        if part.control == "target" and part.observation in observations:
            observed = observations[str(part.observation)]
            pose[..., columns] = observed[..., part.start : part.start + part.size]
    return pose


def find_vectors(specs: Mapping[str, ArraySpec], window_size: int | None) -> dict[str, ArraySpec]:
    """The specs that are a robot's numbers, each named for its record key, as one row of a step."""
    vectors = {}
    for path, spec in specs.items():
        shape = spec.shape[bool(window_size) :]
        is_derived = path in (HISTORY_MASK, CHUNK_MASK, NOISE) or spec.is_optional
        is_fixed = None not in shape and spec.varlen_default_value is None
        width = (shape[-1] or 0) if shape else 1
        is_small = len(shape) <= 2 and 0 < width <= _MAX_COLUMNS
        if spec.is_floating and is_fixed and is_small and not is_derived:
            vectors[path] = spec.replace(shape=(width,), name=spec.name or path)
    return vectors


def to_rows(batch: Arrays, vectors: Mapping[str, ArraySpec]) -> dict[str, np.ndarray]:
    """The `find_vectors` of a batch, by record key, as [samples, rows in a sample, columns]."""
    return {
        str(spec.name): np.asarray(batch[path], np.float64).reshape(
            len(batch[path]), -1, spec.shape[0] or 0
        )
        for path, spec in vectors.items()
        if path in batch and np.size(batch[path])
    }


def join_rows(batches: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """Joins several `to_rows`. A sample with fewer rows than others repeats its own."""
    joined = {}
    for key in dict.fromkeys(key for batch in batches for key in batch):
        arrays = [batch[key] for batch in batches if key in batch]
        most = max(array.shape[1] for array in arrays)
        joined[key] = np.concatenate([a[:, np.arange(most) % a.shape[1]] for a in arrays])
    return joined


def align_batch(
    batch: Arrays, vectors: Mapping[str, ArraySpec], description: Description
) -> dict[str, np.ndarray]:
    """Gives each pose in a batch the one spelling that a model sees."""
    aligned = dict(batch)
    for path, spec in vectors.items():
        parts, known = description.parts.get(str(spec.name), ()), description.ranges
        if path in batch and has_rotations(parts) and spec.name in known:
            rows = batch[path].reshape(-1, spec.shape[0] or 0)
            middle = np.array(known[str(spec.name)].middle)
            aligned[path] = align(rows, middle, parts).reshape(batch[path].shape)
    return aligned


def measure_ranges(features: Arrays, labels: Arrays, description: Description) -> dict[str, Range]:
    """The ranges of some `to_rows`. Poses are spelled near the description's own ranges, if any."""
    present = {key: rows[:, -1] for key, rows in features.items()}
    ranges = {}
    for key in {**features, **labels}:
        parts = description.parts.get(key, ())
        sides = [side[key] for side in (features, labels) if key in side]
        rows = np.concatenate([side.reshape(-1, side.shape[-1]) for side in sides])
        rows = rows[np.isfinite(rows).all(1)]
        if not len(rows):
            continue
        middle = _find_middle(rows, parts)
        if key in description.ranges:
            middle = align(middle, np.array(description.ranges[key].middle), parts)
        rows, step = align(rows, middle, parts), None
        if key in labels and any(part.control == "target" for part in parts) and present:
            pose = find_pose(parts, present)
            pose = np.where(np.isfinite(pose), pose, labels[key][:, 0])
            step = np.nan_to_num(np.abs(align(labels[key][:, 0], pose, parts) - pose)).max(0)
        ranges[key] = Range(rows.min(0), rows.max(0), middle, step)
    return ranges


def widen(first: Range, second: Range) -> Range:
    """The range that covers both, around the first one's middle."""
    steps = [step for step in (first.step, second.step) if step is not None]
    return dataclasses.replace(
        first,
        low=np.minimum(first.low, second.low),
        high=np.maximum(first.high, second.high),
        step=np.array(steps).max(0) if steps else None,
    )


def _find_middle(rows: np.ndarray, parts: Sequence[Part]) -> np.ndarray:
    middle = align(rows, rows[len(rows) // 2], parts).mean(0)
    for part, columns in slice_parts(parts):
        if part.kind != "angle" or part.control == "change":
            continue
        for column in range(columns.start, columns.stop):
            angles = np.sort(rows[:, column] % part.turn)
            gaps = np.diff(angles, append=angles[0] + part.turn)
            opposite = angles[gaps.argmax()] + (gaps.max() + part.turn) / 2
            recorded = np.sort(rows[:, column])[len(rows) // 2]
            middle[column] = opposite - part.turn * np.round((opposite - recorded) / part.turn)
    return middle


def find_idle_scales(mean: np.ndarray, spread: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The least scale to divide each column by: 0, unless all that it shows is a sensor's noise.

    Such a column hardly moves beside the others of its vector, and is tiny, or takes few `levels`,
    or is tiny beside its own value. A small signal that is mistaken for noise is still passed on.
    """
    widest = spread.max(initial=0)
    is_tiny = spread < 2e-3 * np.maximum(1, np.abs(mean))
    is_coarse = levels <= FEW_LEVELS
    is_idle = (spread < 0.01 * widest) & (is_tiny | is_coarse)
    scales = np.where(is_idle, np.maximum(min(1, widest), 0.1 * np.abs(mean)), 0)
    return np.where(is_tiny & is_coarse & ~is_idle, np.maximum(1, 0.1 * np.abs(mean)), scales)


def describe_parts(parts: Sequence[Part]) -> str:
    """The parts in words, for the user."""
    words = []
    for part, columns in slice_parts(parts):
        where = f"column {columns.start}"
        if part.size > 1:
            where = f"columns {columns.start} to {columns.stop - 1}"
        meaning = {"target": "a target", "change": "a change"}.get(str(part.control), "")
        if meaning and part.observation:
            meaning += f" {'for' if part.control == 'target' else 'of'} {part.observation!r}"
        kind = {"vector": "", "binary": "a gripper"}.get(part.kind, part.kind)
        words.append(f"{where}: {', '.join(filter(None, [kind, meaning])) or 'unknown'}")
    return "; ".join(words)
