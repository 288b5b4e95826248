"""Reading demonstrations, and finding their cameras, their state and their action."""

import contextlib
import dataclasses
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot.data import load_episodes, read_description
from tensor2robot.data.importers import import_episodes, registry
from tensor2robot.data.importers.formats.lerobot import is_hub_id
from tensor2robot.errors import ConfigError, DataError, did_you_mean
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import ADAPT, FEATURES, LABELS, Manifest, add_prefix
from tensor2robot.predictors.checks import flatten
from tensor2robot.predictors.demonstrations import Episodes
from tensor2robot.specs.array_spec import ArraySpec, to_array
from tensor2robot.specs.description import Camera, Description

SIDE = 64  # Of the pictures that a taught task works on.
_MAX_STATE = 128
# What a recorder notes about a step, and what would tell a policy the answer or the time.
_BOOKKEEPING = re.compile(
    r"(^|[/._])(next|actions?|rewards?|timestamps?|is_[a-z]+)($|[/._])|"
    r"(^|[/._])(dones?|discount|success|terminated|truncated|index|time|stamp|task|intervention)$"
)
_OBSERVATION = re.compile(r"(steps/)?obs(ervations?)?[/.]")
Steps = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Streams:
    """The record keys that a task reads and gives."""

    cameras: list[str]
    state: list[str]
    action: list[str]
    left_out: list[str] = dataclasses.field(default_factory=list, compare=False)


@contextlib.contextmanager
def open_demonstrations(source: Episodes, size: Sequence[int] | None) -> Iterator[Episodes]:
    """Yields `source`, or if it has another format, its import at that picture size."""
    importer = None
    if isinstance(source, str | os.PathLike) and not fs.is_remote(fs.normalize(source)):
        path = Path(fs.normalize(source))
        is_records = path.is_dir() and any(path.glob("*.tfrecord*"))
        importer = None if is_records else registry.recognize(path)
        importer = importer or ("lerobot" if is_hub_id(path) else None)
    if importer is None:
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        import_episodes(importer, path, folder, size=size, image_format="png")
        yield folder


def find_picture_size(manifest: Manifest) -> Any:
    """The (height, width) of a model's pictures, if they have one."""
    sizes = {spec.shape[-3:-1] for spec in manifest.inputs(ADAPT).values() if spec.is_image}
    return sizes.pop() if len(sizes) == 1 else None


def read_demonstrations(
    source: Episodes, task: str | None, chosen: Mapping[str, Sequence[str] | None]
) -> tuple[list[Demonstration], Streams]:
    """One task's episodes, with small pictures. `chosen` has the user's choice of each stream."""
    demonstrations, streams = [], None
    for name, own_task, steps, description in _read_episodes(source, task):
        streams = streams or find_streams(steps, **chosen)
        demonstrations.append(_make_demonstration(name, own_task, steps, description, streams))
        tasks = list(dict.fromkeys(demonstration.task for demonstration in demonstrations))
        if len(tasks) > 1:
            raise DataError(f"Expected one task's episodes, found {tasks}. Pick one with --task.")
    if streams is None:
        raise DataError(f"Expected episodes{f' of {task!r}' if task else ''}, found none")
    return demonstrations, streams


def find_streams(
    steps: Steps,
    cameras: Sequence[str] | None,
    state: Sequence[str] | None,
    action: Sequence[str] | None,
) -> Streams:
    """The streams that the user named, and of the other kinds, those that are beyond doubt."""
    vectors = [k for k, v in steps.items() if v.ndim <= 2 and v.dtype.kind in "biuf"]
    pictures = [k for k, v in steps.items() if _is_picture(v)]
    if action is None:
        action = [key for key in vectors if re.fullmatch(r"(steps/)?actions?", key)]
        action = action or [key for key in vectors if re.match(r"(steps/)?actions?[/.]", key)]
    if not action:
        raise ConfigError(
            f"Expected a stream named 'action', found the numbers {vectors}. Name it with "
            "--action. If only poses were recorded, make actions with `t2r import`."
        )
    usable = [key for key in steps if key not in action and not _BOOKKEEPING.search(key)]
    # Where a data set sets its observations apart, the rest may be the simulator's own state.
    usable = [key for key in usable if _OBSERVATION.match(key)] or usable
    if cameras is None:
        cameras = [key for key in usable if key in pictures]
        odd = [k for k in usable if steps[k].dtype == np.uint8 and steps[k].ndim > 2]
        if odd and not cameras:
            raise DataError(
                f"{odd[0]}: expected frames of [height, width, 1 or 3], found "
                f"{list(steps[odd[0]].shape[1:])}. Convert them, or give --cameras with no key."
            )
    if state is None:
        state = [k for k in usable if k in vectors and steps[k][0].size <= _MAX_STATE]
    for flag, keys, known in (
        ("cameras", cameras, pictures),
        ("state", state, vectors),
        ("action", action, vectors),
    ):
        for key in keys:
            if key not in known:
                raise ConfigError(
                    f"--{flag}: expected some of {known}, found {key!r}.{did_you_mean(key, known)}"
                )
    if not cameras and not state:
        raise ConfigError(
            f"Expected a camera or a state, found {list(steps)}. Use --cameras or --state."
        )
    left_out = [key for key in steps if key not in (*cameras, *state, *action)]
    return Streams(sorted(cameras), sorted(state), sorted(action), left_out)


def _read_episodes(
    source: Episodes, task: str | None
) -> Iterator[tuple[str, str, Steps, Description]]:
    is_one = isinstance(source, str | os.PathLike | Mapping) or not isinstance(source, Iterable)
    items: Iterable[Any] = [source] if is_one else source  # type: ignore[assignment]
    for number, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            description = read_description(item)
            for episode in load_episodes(item, task=task):
                yield episode.source, episode.task, episode.steps, description
        else:
            values = flatten(item, f"episode {number}")
            own_task = str(next(iter(np.ravel(values.pop("task", "")))))
            if task in (None, own_task):
                steps = {key: to_array(value) for key, value in values.items()}
                yield (
                    f"episode {number}",
                    own_task,
                    {k: v for k, v in steps.items() if v.ndim},
                    Description(),
                )


def _is_picture(steps: np.ndarray) -> bool:
    return steps.dtype == np.uint8 and steps.ndim == 4 and steps.shape[-1] in (1, 3)


def _make_demonstration(
    name: str, task: str, steps: Steps, description: Description, streams: Streams
) -> Demonstration:
    keys = [*streams.cameras, *streams.state, *streams.action]
    lengths = {key: len(steps.get(key, ())) for key in keys}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise DataError(
            f"{name}: expected steps, as many of each stream; found {lengths}. Leave out that "
            "episode, or choose other streams with --cameras and --state."
        )
    arrays, cameras = {}, {}
    for key in streams.cameras:
        recorded = Camera(steps[key].shape[1:3])
        arrays[key] = np.array(recorded.prepare(steps[key], (SIDE, SIDE)))
        cameras[key] = description.cameras.get(key, recorded)
    for key in (*streams.state, *streams.action):
        arrays[key] = np.array(steps[key], np.float32)
    features = {key: arrays[key] for key in (*streams.cameras, *streams.state)}
    labels = {key: arrays[key] for key in streams.action}
    description = dataclasses.replace(description.select({k: k for k in keys}), cameras=cameras)
    arrays = add_prefix(FEATURES, features) | add_prefix(LABELS, labels)
    return Demonstration(name, task, True, arrays, description)


def create_specs(demonstration: Demonstration, chunk: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The specs of a model for such demonstrations, as JSON data."""
    features, labels = {}, {}
    for key, steps in demonstration.arrays.items():
        spec = ArraySpec(
            steps.shape[1:], steps.dtype, data_format="png" if _is_picture(steps) else None
        )
        if key.startswith(FEATURES):
            features[key.removeprefix(FEATURES)] = spec.to_json()
        else:
            labels[key.removeprefix(LABELS)] = spec.replace(shape=(chunk, *spec.shape)).to_json()
    return features, labels
