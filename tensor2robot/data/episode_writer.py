"""Recording episodes from a control loop."""

import collections
import concurrent.futures
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tensor2robot._files import PathLike
from tensor2robot.data import encoding
from tensor2robot.data.images import peek_image
from tensor2robot.data.schema import SIDECAR, TASK, read_sidecar, write_sidecar
from tensor2robot.data.storage import Specs, list_dtype, list_shape, named_specs
from tensor2robot.data.writers import Shard
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs import ExtendedTensorSpec, is_encoded_image_spec
from tensor2robot.specs.tensor_spec import describe

PREFIX = "episode-"
_MAX_BACKLOG = 128  # Steps that wait as raw pixels. Past this, `add_step` waits too.
_MIN_IMAGE_SIDE = 8
_FLOAT32_WHOLE = 2**24


class EpisodeWriter:
    """Writes each episode as one file in a folder, after those that are there already.

    >>> with EpisodeWriter("demos") as writer:  # doctest: +SKIP
    ...     writer.start_episode(task="open the drawer")
    ...     writer.add_step({"camera": pixels, "joints": joints, "action": action})
    ...     writer.end_episode(keep=True)

    `add_step` copies its arrays and returns, while threads encode the images. Once `end_episode`
    returns the episode is on disk, so a process that is killed loses only the open one.

    Args:
      folder: Made if need be.
      step_spec: The specs of one step. None: those of the folder's episodes, or else of the first
        step, in which uint8 pictures become JPEG, uint16 pictures PNG, and floats float32.
      jpeg_quality: From 1 to 100.
      image_format: "jpeg", or "png" to lose nothing, for uint8 pictures that have no spec.
    """

    def __init__(
        self,
        folder: PathLike,
        step_spec: Any = None,
        jpeg_quality: int = 95,
        image_format: str = "jpeg",
    ) -> None:
        if image_format not in ("jpeg", "png"):
            raise ConfigError(f"image_format: expected 'jpeg' or 'png', found {image_format!r}")
        self.folder = os.path.expanduser(os.fspath(folder))
        self._jpeg_quality, self._image_format = jpeg_quality, image_format
        try:
            tf.io.gfile.makedirs(self.folder)
            names = tf.io.gfile.listdir(self.folder)
        except tf.errors.OpError as error:
            raise DataError(f"Cannot write to {self.folder}: {error.message}") from error
        numbers = [re.fullmatch(rf"{PREFIX}(\d+)\.tfrecord", name) for name in names]
        self._next_number = max((int(match[1]) + 1 for match in numbers if match), default=0)
        self.num_episodes = sum(map(bool, numbers))
        self._stored = self._read_specs()
        self._has_given_specs = step_spec is not None
        self._specs = self._stored if step_spec is None else self._checked(named_specs(step_spec))
        self._pool = concurrent.futures.ThreadPoolExecutor(2, "EpisodeWriter")
        self._episode: Any = None
        self._backlog: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._num_steps = 0

    def start_episode(self, task: str = "") -> None:
        """Opens an episode of the named task."""
        if self._episode is not None:
            raise DataError("An episode is open already. Call end_episode(keep=...) first.")
        if not isinstance(task, str | bytes):
            raise DataError(f"task: expected a name as text, found {task!r}")
        self._episode, self._num_steps = tf.train.SequenceExample(), 0
        name = task.encode() if isinstance(task, str) else task
        self._episode.context.feature[TASK].bytes_list.value.append(name)

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Adds a dict of arrays, numbers or text. A step that is refused changes nothing."""
        self._check_open("add_step")
        values = encoding.flatten_values(step)
        specs = self._specs or self._checked({k: self._infer(k, v) for k, v in values.items()})
        where = f"{self.folder}, step {self._num_steps} of the open episode"
        arrays = encoding.to_arrays(specs, values, where)
        if not self._has_given_specs and (extras := [key for key in values if key not in specs]):
            raise DataError(f"{where}: expected the keys {list(specs)}, found also {extras}")
        self._specs = specs
        self._backlog.append(self._pool.submit(self._encode, specs, arrays))
        self._num_steps += 1
        self._collect(_MAX_BACKLOG)

    def end_episode(self, keep: bool = True) -> str | None:
        """Writes the open episode and returns its path, or discards it and returns None."""
        self._check_open("end_episode")
        path = None
        if keep and self._num_steps:
            self._collect(0)
            path = self._write()  # If this raises the episode stays open, to try again.
        self._episode = None
        self._backlog.clear()
        if not self.num_episodes and not self._has_given_specs:
            self._specs = self._stored
        return path

    def close(self) -> None:
        """Stops the threads. An episode that was never ended is discarded, with a warning."""
        if self._episode is not None and self._num_steps:
            logging.getLogger("tensor2robot").warning(
                f"{self.folder}: discarding {self._num_steps} steps of an episode never ended"
            )
        self._episode = None
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> "EpisodeWriter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _check_open(self, method: str) -> None:
        if self._episode is None:
            raise DataError(f"{method} needs an open episode. Call start_episode(task=...) first.")

    def _read_specs(self) -> Specs:
        sidecar = read_sidecar(self.folder)
        if sidecar and sidecar[0] != PREFIX:
            raise DataError(f"{self.folder} holds other data than episodes. Use another folder.")
        steps = {k: s for k, s in sidecar[1].items() if s.is_sequence} if sidecar else {}
        return {key: spec.replace(name=key, is_sequence=False) for key, spec in steps.items()}

    def _checked(self, specs: Specs) -> Specs:
        specs = {key: spec.replace(is_sequence=False) for key, spec in specs.items()}
        if not specs or any(spec.name == TASK for spec in specs.values()):
            raise DataError(
                f"Expected a step to have keys, and none of them {TASK!r}, which start_episode "
                f"sets; found {list(specs)}"
            )
        if self._stored and _layout(specs) != _layout(self._stored):
            found, given = (
                {spec.name: describe(spec) for spec in side.values()}
                for side in (self._stored, specs)
            )
            raise DataError(
                f"{os.path.join(self.folder, SIDECAR)}: the episodes here have the steps {found}, "
                f"so steps of {given} cannot join them. Use another folder."
            )
        return specs

    def _infer(self, key: str, value: Any) -> ExtendedTensorSpec:
        if isinstance(value, bytes) and (image := peek_image(value)):
            return ExtendedTensorSpec(image.shape, image.dtype, key, data_format=image.data_format)
        array = np.asarray(value)
        shape, dtype = array.shape, array.dtype
        if dtype.kind in "SUO":
            return ExtendedTensorSpec(shape, tf.string, key)
        is_picture = len(shape) >= 2 and shape[2:] in ((), (1,), (3,))
        if is_picture and min(shape[:2]) >= _MIN_IMAGE_SIDE and dtype in (np.uint8, np.uint16):
            data_format = self._image_format if dtype == np.uint8 else "png"
            return ExtendedTensorSpec((*shape, 1)[:3], dtype, key, data_format=data_format)
        if dtype == np.float64 and np.any(np.abs(array[np.isfinite(array)]) > _FLOAT32_WHOLE):
            return ExtendedTensorSpec(shape, dtype, key, data_format="raw")  # Such as time.time().
        return ExtendedTensorSpec(shape, tf.float32 if dtype.kind == "f" else dtype, key)

    def _encode(self, specs: Specs, arrays: dict[str, np.ndarray]) -> list[Any]:
        by_name = {spec.name: (spec, arrays.get(key)) for key, spec in specs.items()}
        return [
            (spec, [] if array is None else encoding.to_entries(spec, array, self._jpeg_quality))
            for spec, array in by_name.values()
        ]

    def _collect(self, max_backlog: int) -> None:
        """Moves encoded steps into the episode, waiting only for those past `max_backlog`."""
        lists = self._episode.feature_lists.feature_list
        while self._backlog and (len(self._backlog) > max_backlog or self._backlog[0].done()):
            for spec, entries in self._backlog[0].result():
                encoding.fill(lists[spec.name].feature.add(), spec, entries)
            self._backlog.popleft()

    def _write(self) -> str:
        if not self._stored:
            steps = {s.name: s.replace(name=None, is_sequence=True) for s in self._specs.values()}
            write_sidecar(self.folder, PREFIX, {TASK: ExtendedTensorSpec((), tf.string), **steps})
            self._stored = self._read_specs()
        shard = Shard(self._path())
        shard.write(self._episode)
        shard.close()
        while not _claim(shard.partial_path, self._path()):  # Another writer took the number.
            self._next_number += 1
        path = self._path()
        self._next_number += 1
        self.num_episodes += 1
        return path

    def _path(self) -> str:
        return os.path.join(self.folder, f"{PREFIX}{self._next_number:06d}.tfrecord")


def _layout(specs: Specs) -> dict[str, Any]:
    """What must agree between episodes for one spec to read them all."""
    return {
        spec.name: (
            list_dtype(spec),
            list_shape(spec),
            spec.shape if spec.data_format else None,
            spec.dtype == tf.uint16 if is_encoded_image_spec(spec) else spec.data_format,
        )
        for spec in specs.values()
    }


def _claim(source: str, target: str) -> bool:
    """Renames a file unless the name is taken."""
    try:
        os.link(source, target)  # Unlike a rename, this never replaces.
    except FileExistsError:
        return False
    except OSError:  # A remote folder, or a disk without links.
        try:
            tf.io.gfile.rename(source, target, overwrite=False)
        except tf.errors.AlreadyExistsError:
            return False
    else:
        os.remove(source)
    return True
