"""From a task's demonstrations to the samples that its learner adapts on."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensor2robot.export.arrays import Arrays, batch_size, made_up_batch
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import ADAPT, FEATURES, LABELS, Manifest, add_prefix, under
from tensor2robot.predictors.demonstrations import check_arrays, join
from tensor2robot.specs import motion
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description, Range, slice_parts
from tensor2robot.specs.inference import infer_parts
from tensor2robot.specs.window import EpisodeWindow

# How many times its vector's usual size a wild reading is: if it is brief, or however it lasts.
_WILD, _ALWAYS_WILD, _BRIEF_STEPS = 20, 1000, 3
_FEW_SAMPLES = 10
THINNED = "The demonstrations were thinned from %d samples to %d, this model's max_samples."
_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Steps:
    """One demonstration as this model takes it, and which of its rows are worth learning from."""

    name: str
    is_episode: bool
    arrays: Arrays
    is_used: np.ndarray


class Samples(NamedTuple):
    """One batch of `features/...` and `labels/...`, and what a task knows of it."""

    arrays: Arrays
    description: Description
    owners: np.ndarray  # Each row's number among the distinct demonstrations.
    steps: np.ndarray  # And its step in that one.


def prepare_samples(demonstrations: Sequence[Demonstration], manifest: Manifest) -> Samples:
    """Checks, cleans, thins and joins demonstrations.

    Only the rows that are used are joined, so memory is bounded by the learner's `max_samples`.
    """
    specs = manifest.inputs(ADAPT)
    if not demonstrations:
        return Samples(made_up_batch(specs, 0), manifest.description, *np.zeros((2, 0), int))
    vectors = add_prefix(FEATURES, manifest.vectors[0]) | add_prefix(LABELS, manifest.vectors[1])
    vectors = {key: spec for key, spec in vectors.items() if key in specs}
    distinct = {demonstration.digest: demonstration for demonstration in demonstrations}
    steps, description = _read_steps(list(distinct.values()), manifest, vectors)
    _leave_out_wild_readings(steps, vectors, manifest.episode_window or EpisodeWindow())
    description = _measure(steps, manifest, vectors, description)
    for own in steps:
        own.arrays = motion.align_batch(own.arrays, vectors, description)
    _leave_out_rest(steps)
    _thin(steps, vectors, manifest.max_samples)
    arrays = _to_trained_binary_values(_join_samples(steps, manifest), manifest, description)
    _spell_targets_near_poses(arrays, manifest, description)
    rows = [np.flatnonzero(own.is_used) for own in steps]
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    return Samples(arrays, description, owners, np.concatenate(rows))


def _read_steps(
    demonstrations: Sequence[Demonstration], manifest: Manifest, vectors: Mapping[str, ArraySpec]
) -> tuple[list[_Steps], Description]:
    """Checks each against the training data and those before it, and orders its columns alike."""
    description, found = manifest.description, []
    for demonstration in demonstrations:
        arrays, own = check_arrays(demonstration, manifest), demonstration.description
        orders = own.column_orders(description, demonstration.name)
        unmoved = {
            key: parts
            for key, parts in own.parts.items()
            if not orders.keys() & {key, *(part.observation for part in parts)}
        }
        own = dataclasses.replace(own, parts=unmoved)
        description = description.fill(own)
        # The newest recording is the one most likely to have the robot's present camera.
        description = dataclasses.replace(
            description, cameras={**description.cameras, **own.cameras}
        )
        for key, spec in manifest.inputs(ADAPT).items():
            name = spec.name or key.partition("/")[2]
            if name in orders:
                arrays[key] = arrays[key][..., orders[name]]
        for key, spec in vectors.items():
            parts = description.parts.get(str(spec.name), ())
            motion.check_rotations(f"{demonstration.name}: {key}", arrays[key], parts)
        is_used = np.ones(batch_size(arrays), bool)
        found.append(_Steps(demonstration.name, demonstration.is_episode, arrays, is_used))
    return found, description


def _leave_out_wild_readings(
    steps: Sequence[_Steps], vectors: Mapping[str, ArraySpec], window: EpisodeWindow
) -> None:
    """Such as 65535 for no reading. One would outweigh all the other samples."""
    for key, spec in vectors.items():
        if spec.is_sequence:
            continue
        sizes = [np.abs(own.arrays[key]).reshape(len(own.is_used), -1).max(1) for own in steps]
        ordered = np.sort(np.concatenate(sizes))
        if len(ordered) < 8:
            continue
        usual = ordered[-1 - max(1, len(ordered) // 20)]
        if not usual:  # A flag that is seldom raised.
            continue
        usual = max(usual, 0.1)
        for own, size in zip(steps, sizes, strict=True):
            is_wild = size > _WILD * usual
            # A value that lasts, or an action that ends an episode, may be a rare but real event.
            is_final_action = own.is_episode and key.startswith(LABELS) and is_wild[-1]
            if is_wild.sum() > _BRIEF_STEPS or is_final_action:
                is_wild = size > _ALWAYS_WILD * usual
            if not is_wild.any():
                continue
            _log.warning(
                "%s: left out the steps %s, where %r reads up to %.4g and not about %.3g.",
                *(own.name, np.flatnonzero(is_wild)[:10].tolist(), spec.name, size.max(), usual),
            )
            offsets = window.history_offsets if key.startswith(FEATURES) else window.chunk_offsets
            if own.is_episode and offsets is not None:
                covered = np.clip(np.arange(len(size))[:, None] + offsets, 0, len(size) - 1)
                is_wild = is_wild[covered].any(1)
            own.is_used &= ~is_wild


def _measure(
    steps: Sequence[_Steps],
    manifest: Manifest,
    vectors: Mapping[str, ArraySpec],
    description: Description,
) -> Description:
    """Adds what the actions mean, where that is unknown and beyond doubt, and each range."""
    sides = []
    for prefix in (FEATURES, LABELS):
        specs = {key: spec for key, spec in vectors.items() if key.startswith(prefix)}
        used = [{key: own.arrays[key][own.is_used] for key in specs} for own in steps]
        sides.append([motion.to_rows(arrays, specs) for arrays in used])
    episodes = [n for n, own in enumerate(steps) if own.is_episode and own.is_used.sum() > 1]
    first_labels = sides[1][episodes[0]] if episodes else {}
    for key, first in first_labels.items():
        if key not in description.parts and first.shape[1] == 1:
            actions = [sides[1][n][key][:, 0] for n in episodes]
            observations = [{k: rows[:, -1] for k, rows in sides[0][n].items()} for n in episodes]
            parts = infer_parts(actions, observations, description, key)
            if any(part.control or part.kind != "vector" for part in parts):
                _log.info("From the demonstrations, %r is %s.", key, motion.describe_parts(parts))
                description = description.fill(Description(parts={key: parts}))
    features, labels = (motion.join_rows(side) for side in sides)
    count = sum(int(own.is_used.sum()) for own in steps)
    ranges = {
        key: _widen(own, key, count, manifest, description)
        for key, own in motion.measure_ranges(features, labels, description).items()
    }
    return Description(ranges=ranges).fill(description)


def _widen(own: Range, key: str, count: int, manifest: Manifest, description: Description) -> Range:
    """A trained model may rightly do what its training data did. A gripper keeps its own values."""
    if key in manifest.description.ranges:
        widened = motion.widen(own, manifest.description.ranges[key])
    elif manifest.global_step or count < _FEW_SAMPLES:
        # The export is too old to say, or so few samples show a size and no range.
        most = np.full(len(own.low), 5 * np.abs(np.r_[own.low, own.high]).max())
        widened = motion.widen(own, Range(-most, most, own.middle))
    else:
        return own
    low, high = np.array(widened.low), np.array(widened.high)
    for part, columns in slice_parts(description.parts.get(key, ())):
        if part.kind == "binary":
            low[columns], high[columns] = own.low[columns], own.high[columns]
    return dataclasses.replace(widened, low=low, high=high)


def _leave_out_rest(steps: Sequence[_Steps]) -> None:
    """A wait before starting teaches a policy to wait for ever. One step of a stop is enough."""
    starts = []
    episodes = [own for own in steps if own.is_episode and own.is_used.sum() > 2]
    signals = [_read_signals(own) for own in episodes]
    for own, signal in zip(episodes, signals, strict=True):
        rows = np.flatnonzero(own.is_used)
        own.is_used[rows[: _count_resting(signal)]] = False
        starts.append({k: v[0] for k, v in signal.items() if k.startswith(FEATURES)})
    for own, signal in zip(episodes, signals, strict=True):
        rows = np.flatnonzero(own.is_used)
        count = min(_count_resting({k: v[::-1] for k, v in signal.items()}), len(rows) - 2)
        if count > 0:
            # Where an episode ends as another starts, a stop would keep that one from starting.
            is_at_start = any(_is_at(signal, start) for start in starts)
            own.is_used[rows[-count - 1 if is_at_start else -count :]] = False


def _read_signals(own: _Steps) -> Arrays:
    """Each numeric stream's used steps as [steps, numbers], with pictures made coarse."""
    signals = {}
    for key, array in own.arrays.items():
        if array.dtype != object and array.size:
            if array.ndim == 4 and min(array.shape[1:3]) >= 8:
                height, width = array.shape[1] // 8, array.shape[2] // 8
                cells = array[:, : 8 * height, : 8 * width].reshape(
                    len(array), 8, height, 8, width, -1
                )
                array = cells.mean((2, 4), dtype=np.float32)
            signals[key] = array[own.is_used].reshape(own.is_used.sum(), -1).astype(np.float64)
    return signals


def _count_resting(signals: Arrays) -> int:
    """How many first steps have the first one's action, and lead to no new observation."""
    still, steady = [], []
    for key, values in signals.items():
        distances = np.linalg.norm(values - values[0], axis=1)
        usual_move = np.median(np.linalg.norm(np.diff(values, axis=0), axis=1))
        is_noise = len(values) >= 10 and distances.max() < 3 * usual_move
        if key.startswith(LABELS) and distances.max():
            steady.append(int(np.argmax(distances > 0.05 * distances.max())))
        elif key.startswith(FEATURES) and distances.max() and not is_noise:
            share = 0.01 if values.shape[1] < 64 else 0.05  # A camera is noisier than a joint.
            still.append(int(np.argmax(distances > share * distances.max())) - 1)
    return min(still + steady) if still else 0


def _is_at(signals: Arrays, start: Arrays) -> bool:
    """Whether an episode's last observation is `start`."""
    return all(
        np.linalg.norm(signals[key][-1] - value)
        <= 0.05 * np.linalg.norm(signals[key] - signals[key][-1], axis=1).max()
        for key, value in start.items()
        if value.shape == signals[key].shape[1:]
    )


def _thin(steps: Sequence[_Steps], vectors: Mapping[str, ArraySpec], limit: int | None) -> None:
    """Keeps `limit` rows: short demonstrations whole, long ones evenly, and whatever is rare."""
    rows = [np.flatnonzero(own.is_used) for own in steps]
    count = sum(map(len, rows))
    if limit is None or count <= limit:
        return
    _log.warning(THINNED, count, limit)
    keys = [key for key, spec in vectors.items() if not spec.is_sequence]
    is_kept = [np.zeros(len(own), bool) for own in rows]
    left = limit - limit // 4 if keys else limit
    shortest_first = sorted(range(len(rows)), key=lambda number: len(rows[number]))
    for position, number in enumerate(shortest_first):
        size = min(len(rows[number]), -(-left // (len(rows) - position)))
        is_kept[number][np.arange(size) * len(rows[number]) // max(size, 1)] = True
        left -= size
    kept = np.concatenate(is_kept)
    if keys:
        points = [
            np.concatenate([_first_row(own.arrays[key], vectors[key]) for key in keys], 1)[used]
            for own, used in zip(steps, rows, strict=True)
        ]
        _keep_farthest(np.concatenate(points, dtype=np.float32), kept, limit)
    pieces = np.split(kept, np.cumsum([len(own) for own in rows])[:-1])
    for own, own_rows, piece in zip(steps, rows, pieces, strict=True):
        own.is_used[own_rows[~piece]] = False


def _first_row(array: np.ndarray, spec: ArraySpec) -> np.ndarray:
    """[samples, columns], whether or not the samples are windows."""
    return array.reshape(len(array), -1)[:, : spec.shape[0]]


def _keep_farthest(points: np.ndarray, is_kept: np.ndarray, limit: int) -> None:
    """Marks, one by one, the point that is farthest from all those that are kept."""
    points = (points - points.mean(0)) / np.maximum(points.std(0), 1e-6)
    squares = np.square(points).sum(1)
    nearest = np.full(len(points), np.inf, np.float32)
    kept = np.flatnonzero(is_kept)
    for block in np.array_split(kept, 1 + len(kept) // 64):
        distances = squares[block] - 2 * points @ points[block].T
        nearest = np.minimum(nearest, distances.min(1, initial=np.inf) + squares)
    for _ in range(limit - len(kept)):
        index = np.where(is_kept, -np.inf, nearest).argmax()
        is_kept[index] = True
        nearest = np.minimum(nearest, squares - 2 * points @ points[index] + squares[index])


def _join_samples(steps: Sequence[_Steps], manifest: Manifest) -> Arrays:
    specs, window = manifest.inputs(ADAPT), manifest.episode_window or EpisodeWindow()
    columns: dict[str, list[np.ndarray]] = {key: [] for key in specs}
    for own in steps:
        rows = np.flatnonzero(own.is_used)
        if own.is_episode:
            features = window.window_features(under(FEATURES, own.arrays), rows)
            labels = window.window_labels(under(LABELS, own.arrays), rows)
            batch = add_prefix(FEATURES, features) | add_prefix(LABELS, labels)
        else:
            batch = own.arrays if own.is_used.all() else {k: v[rows] for k, v in own.arrays.items()}
        for key, column in columns.items():
            column.append(batch[key].astype(specs[key].dtype, copy=False))
    return {key: join(column, specs[key], key) for key, column in columns.items()}


def _spell_targets_near_poses(
    samples: Arrays, manifest: Manifest, description: Description
) -> None:
    """A joint that goes all the way round passes the wrap, wherever that was put."""
    features, labels = manifest.vectors
    for path, spec in labels.items():
        parts = description.parts.get(str(spec.name), ())
        if motion.has_rotations(parts) and LABELS + path in samples and not spec.is_sequence:
            observed = motion.to_rows(under(FEATURES, samples), features)
            pose = motion.find_pose(parts, {key: rows[:, -1:] for key, rows in observed.items()})
            rows = samples[LABELS + path].reshape(batch_size(samples), -1, spec.shape[0] or 1)
            rows[...] = motion.align(rows, np.where(np.isnan(pose), rows, pose), parts)


def _to_trained_binary_values(
    samples: Arrays, manifest: Manifest, description: Description
) -> Arrays:
    """A gripper that closes on a wide object is closed, whatever its width was in training."""
    for label, column, trained, own in pair_binary_values(manifest, description):
        if LABELS + label in samples and own[0] < own[1]:
            values = samples[LABELS + label].reshape(-1, manifest.vectors[1][label].shape[0] or 1)
            values[:, column] = np.where(values[:, column] > np.mean(own), trained[1], trained[0])
    return samples


def pair_binary_values(
    manifest: Manifest, description: Description
) -> list[tuple[str, int, Sequence[float], Sequence[float]]]:
    """Each binary column's label and position, its values in training, and those in the task."""
    pairs: list[tuple[str, int, Sequence[float], Sequence[float]]] = []
    for label, columns in manifest.binary_values.items():
        spec = manifest.vectors[1].get(label)
        own = description.ranges.get(str(spec.name)) if spec else None
        if own is not None:
            pairs += [
                (label, int(n), trained, (own.low[int(n)], own.high[int(n)]))
                for n, *trained in columns
            ]
    return pairs
