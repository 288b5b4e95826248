"""Recording episodes from a control loop. It needs no TensorFlow."""

import atexit
import concurrent.futures
import functools
import logging
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import encoding, pictures, sidecars
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import (
    FLOATS,
    STRINGS,
    DataLimits,
    Specs,
    describe,
    flatten_values,
    named_specs,
)
from tensor2robot.data.writers import Shard, claim, writing
from tensor2robot.errors import DataError, check_choice
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description

PREFIX = "episode-"
_MAX_BACKLOG = 256  # Frames that wait as raw pixels. Past this, adding waits too.
_TOO_LARGE = "Its earlier steps are kept: end it and start another."

_log = logging.getLogger(__name__)


class EpisodeWriter:
    """Writes each episode as one file in a folder, after those that are there already.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, EpisodeWriter(folder) as writer:
    ...     writer.start_episode(task="open the drawer")
    ...     writer.add_step({"joints": [0.0, 0.5], "action": [0.1, 0.5]})
    ...     os.path.basename(writer.end_episode(keep=True))
    'episode-000000.tfrecord'

    `add_step` copies its arrays and returns, while threads encode the images. Once `end_episode`
    returns the episode is on disk, so a process that is killed loses only the open one. After an
    error, `close` keeps the open one aside.

    Args:
      folder: Made if need be.
      step_spec: The specs of one step, or dicts of their fields. None: those of the folder's
        episodes, or else of the first step, in which uint8 pictures become JPEG and uint16 pictures
        PNG. Floats become float32, unless that would move one in the first episode by over 1e-4.
      jpeg_quality: From 1 to 100.
      image_format: "jpeg", or "png" to lose nothing, for uint8 pictures that have no spec.
      exact_floats: Whether float64 values that have no spec are always stored as float64.
      description: What the steps mean: a `Description`, or a dict of its fields. Columns that the
        folder has in another order are stored in the folder's.

    Raises:
      DataError: If the folder cannot be written, or holds steps other than `step_spec`'s.
    """

    def __init__(
        self,
        folder: PathLike,
        step_spec: Any = None,
        jpeg_quality: int = 95,
        image_format: str = "jpeg",
        exact_floats: bool = False,
        description: Description | Mapping[str, Any] | None = None,
    ) -> None:
        image_format = str(image_format).lower().replace("jpg", "jpeg")
        self._image_format = check_choice("image_format", image_format, ("jpeg", "png"))
        self._jpeg_quality = encoding.check_quality(jpeg_quality)
        self._exact_floats = exact_floats
        self.folder = fs.normalize(folder)
        with writing(self.folder):
            fs.make_dirs(self.folder)
            names = fs.list_dir(self.folder)
        numbers = [re.fullmatch(rf"{PREFIX}(\d+)\.tfrecord", name) for name in names]
        self._next_number = max((int(match[1]) + 1 for match in numbers if match), default=0)
        self.num_episodes = sum(map(bool, numbers))
        self._description = sidecars.to_description(description)
        self._stored = self._read_specs()
        self._has_given_specs = step_spec is not None
        self._specs = (
            self._stored if step_spec is None else self._fit_to_folder(named_specs(step_spec))
        )
        self._pool = concurrent.futures.ThreadPoolExecutor(2, "EpisodeWriter")
        self._episode: encoding.EpisodeEncoder | None = None
        self._num_steps = 0
        self._merged, self._orders = self._merge_descriptions()
        # The steps so far of each float32 key that may yet turn out to need float64.
        self._floats: dict[str, list[np.ndarray]] = {}

    @property
    def step_spec(self) -> dict[str, ArraySpec]:
        """The specs of the steps that the folder holds, by record key. Empty in a new folder."""
        return dict(self._stored)

    def start_episode(self, task: str = "") -> None:
        """Opens an episode of the task that has this name."""
        if self._episode is not None:
            raise DataError("An episode is open already. Call end_episode(keep=...) first.")
        if not isinstance(task, str | bytes):
            raise DataError(f"task: expected a name as text, found {task!r}")
        name = task.encode(errors="backslashreplace") if isinstance(task, str) else task
        limit = DataLimits().max_record_bytes
        self._episode = encoding.EpisodeEncoder(name, self._pool, _MAX_BACKLOG, limit, _TOO_LARGE)
        atexit.register(self.close)  # An error may end a program that has no `with` block.

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Adds one step to the open episode. A step that is refused changes nothing.

        Args:
          step: Arrays, numbers, text or encoded images by key. Dicts may be nested.

        Raises:
          DataError: If it is unlike the other steps, or would make the episode too large to read.
        """
        self._add("add_step", flatten_values(step), is_block=False)

    def add_steps(self, steps: Mapping[str, Any]) -> None:
        """Adds many steps at once, which is quicker. Steps that are refused change nothing.

        Args:
          steps: Under each key, an array or a list with one entry for each step.

        Raises:
          DataError: As `add_step` does, and if the keys have different numbers of steps.
        """
        values = flatten_values(steps)
        try:
            counts = {key: len(value) for key, value in values.items()}
        except TypeError as error:
            raise DataError(f"add_steps: expected arrays or lists of steps ({error})") from error
        if len(set(counts.values())) > 1:
            raise DataError(f"add_steps: expected one number of steps, found {counts}")
        if not counts or any(counts.values()):
            self._add("add_steps", values, is_block=True)

    def end_episode(self, keep: bool = True) -> str | None:
        """Ends the open episode, and returns its file, or None if it was not written.

        Args:
          keep: False discards it. So does having no steps.

        Raises:
          DataError: If it cannot be written. It then stays open, to try again.
        """
        episode = self._open_episode("end_episode")
        path = self._write(episode.to_message()) if keep and self._num_steps else None
        self._forget_episode()
        return path

    def close(self) -> None:
        """Stops the threads. An episode that was never ended goes to a folder that readers skip."""
        try:
            if self._episode is not None and self._num_steps:
                self._keep_aside(self._episode.to_message())
            self._forget_episode()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> "EpisodeWriter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _open_episode(self, method: str) -> encoding.EpisodeEncoder:
        if self._episode is None:
            raise DataError(f"{method} needs an open episode. Call start_episode(task=...) first.")
        return self._episode

    def _forget_episode(self) -> None:
        atexit.unregister(self.close)
        self._episode, self._num_steps, self._floats = None, 0, {}
        if not self._has_given_specs:
            self._specs = self._stored

    def _keep_aside(self, episode: Any) -> None:
        name = uuid.uuid4().hex[:8]
        folder = os.path.join(self.folder, f"unfinished-{name}.partial")
        shard = Shard(os.path.join(folder, f"{PREFIX}{name}.tfrecord"))
        shard.write(episode)
        shard.publish()
        with writing(folder):
            self._write_sidecar(folder, self._merged)
        _log.warning(
            f"The {self._num_steps:,} steps of an episode that was never ended are in {folder}. To "
            "use them, name that folder too, or move its episode beside the others."
        )

    def _add(self, method: str, values: dict[str, Any], is_block: bool) -> None:
        episode = self._open_episode(method)
        if not self._specs:  # Another writer may have begun the folder since this one was made.
            self._specs = self._stored = self._read_specs()
        specs = self._specs or self._fit_to_folder(
            {key: self._infer(key, v[0] if is_block else v) for key, v in values.items()}
        )
        arrays = self._check_steps(specs, values, is_block)
        count = len(next(iter(values.values()))) if is_block and values else 1

        # Until the first episode is written, a key that turns out to need float64 can still get it.
        is_undecided = not self._stored and not self._has_given_specs
        widened = []
        for key, array in arrays.items():
            if is_undecided and encoding.is_rounded(specs[key], array):
                specs = specs | {key: encoding.widen(specs[key])}
                arrays[key] = np.concatenate([*self._floats.get(key, []), array])
                widened.append(key)
            encoding.check_rounding(specs[key], array, self.folder, self._has_given_specs)

        keys = encoding.by_record_key(specs, arrays)
        pieces = {name: self._encode(specs[key], arrays[key]) for name, key in keys.items()}
        for spec in specs.values():
            if spec.name not in pieces:
                pieces[str(spec.name)] = [encoding.to_blank_steps(spec, count)]
        episode.add(pieces, restarted=widened)
        self._specs, self._num_steps = specs, self._num_steps + count
        for key, array in arrays.items():
            if is_undecided and specs[key].dtype == FLOATS:
                self._floats.setdefault(key, []).append(array)

    def _check_steps(
        self, specs: Specs, values: dict[str, Any], is_block: bool
    ) -> dict[str, np.ndarray]:
        """Returns copies of the values as [steps, ...], with columns in the folder's order."""
        where = f"{self.folder}, step {self._num_steps} of the open episode"
        arrays = encoding.to_arrays(specs, values, where, is_block)
        if not self._has_given_specs and (extras := [key for key in values if key not in specs]):
            raise DataError(f"{where}: expected the keys {list(specs)}, found also {extras}")
        if not self._num_steps:
            by_name = {str(spec.name): spec for spec in specs.values()}
            sidecars.check_sizes(self._description, by_name, self.folder)
            self._merged, self._orders = self._merge_descriptions()
        for key, array in arrays.items():
            if order := self._orders.get(str(specs[key].name)):
                arrays[key] = sidecars.reorder_columns(array, order)
        return arrays if is_block else {key: array[None] for key, array in arrays.items()}

    def _encode(self, spec: ArraySpec, steps: np.ndarray) -> list[bytes | encoding.Job]:
        """Encodes numbers and text now, and leaves each frame to the threads."""
        encode = functools.partial(encoding.to_feature_list, spec, jpeg_quality=self._jpeg_quality)
        if not spec.is_image or steps.dtype == STRINGS:
            return [encode(steps)]
        pictures.check_encodable(steps, spec)
        size = encoding.bound_size(spec.replace(shape=steps.shape[1:]), 1)
        return [encoding.Job(functools.partial(encode, frame), size) for frame in steps[:, None]]

    def _infer(self, key: str, value: Any) -> ArraySpec:
        spec = encoding.infer_spec(key, value, self._image_format)
        is_wide = spec.dtype == FLOATS and np.asarray(value).dtype.itemsize > FLOATS.itemsize
        return encoding.widen(spec) if is_wide and self._exact_floats else spec

    def _merge_descriptions(self) -> tuple[Description, sidecars.Orders]:
        """The folder's description with this writer's, and how to reorder this writer's columns."""
        where = f"{self.folder} holds other episodes"
        stored = sidecars.read_description(self.folder)
        merged, orders = sidecars.merge_descriptions({where: self._description}, stored)
        return merged, orders[where]

    def _store_description(self) -> None:
        """Adds to the sidecar what this writer knows and the folder does not."""
        merged, orders = self._merge_descriptions()
        if orders != self._orders:
            raise DataError(
                f"Another writer began {self.folder} with the columns of {list(orders)} in another "
                "order. Use another folder."
            )
        if merged != sidecars.read_description(self.folder):
            sidecars.update_sidecar(self.folder, **merged.to_json())

    def _read_specs(self) -> Specs:
        sidecar = sidecars.read_sidecar(self.folder)
        if sidecar and sidecar[0] != PREFIX:
            raise DataError(f"{self.folder} holds other data than episodes. Use another folder.")
        specs = sidecar[1] if sidecar else {}
        return {key: spec.replace(is_sequence=False) for key, spec in specs.items() if key != TASK}

    def _fit_to_folder(self, specs: Specs) -> Specs:
        """The specs to write by: these, stored as the folder's episodes are."""
        names = [str(spec.name) for spec in specs.values()]
        if not names or TASK in names or not all(name and _is_utf8(name) for name in names):
            raise DataError(
                f"Expected a step to have keys of text, none empty and none of them {TASK!r}, "
                f"which start_episode sets; found {names}"
            )
        # A list in a record holds float32 alone.
        specs = {
            key: (encoding.widen(s) if s.dtype == np.float64 and not s.data_format else s).replace(
                is_sequence=False
            )
            for key, s in named_specs(specs).items()
        }
        if not self._stored:
            return specs
        if _layout(specs) != _layout(self._stored):
            raise self._cannot_join(specs)
        return {key: _stored_as(spec, self._stored[str(spec.name)]) for key, spec in specs.items()}

    def _cannot_join(self, specs: Specs) -> DataError:
        found, given = (
            {s.name: describe(s) for s in side.values()} for side in (self._stored, specs)
        )
        return DataError(
            f"{os.path.join(self.folder, sidecars.SIDECAR)}: the episodes here have the steps "
            f"{found}, so steps of {given} cannot join them. Use another folder."
        )

    def _write(self, episode: Any) -> str:
        with writing(self.folder):
            if not self._stored:
                self._declare()
            self._store_description()
            shard = Shard(self._path())
            shard.write(episode)
            shard.close()
            while not claim(shard.partial_path, self._path()):  # Another writer took the number.
                self._next_number += 1
        path = self._path()
        self._next_number += 1
        self.num_episodes += 1
        return path

    def _declare(self) -> None:
        """Writes the sidecar, or checks against the one that another writer has written since."""
        draft = os.path.join(self.folder, f".{uuid.uuid4().hex[:8]}.tmp")
        self._write_sidecar(draft, self._description)
        claim(*(os.path.join(folder, sidecars.SIDECAR) for folder in (draft, self.folder)))
        fs.remove(draft)
        self._stored = self._read_specs()
        try:
            if self._fit_to_folder(self._specs) != self._specs:
                raise self._cannot_join(self._specs)
        except DataError:
            self._stored = {}  # So that trying again checks again.
            raise

    def _write_sidecar(self, folder: str, description: Description) -> None:
        steps = {str(s.name): s.replace(name=None, is_sequence=True) for s in self._specs.values()}
        specs = {TASK: ArraySpec((), STRINGS), **steps}
        sidecars.write_sidecar(folder, PREFIX, specs, **description.to_json())

    def _path(self) -> str:
        return os.path.join(self.folder, f"{PREFIX}{self._next_number:06d}.tfrecord")


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _stored_as(spec: ArraySpec, stored: ArraySpec) -> ArraySpec:
    spec = spec.replace(is_optional=spec.is_optional and stored.is_optional)
    return (
        spec if spec.is_image else spec.replace(dtype=stored.dtype, data_format=stored.data_format)
    )


def _layout(specs: Specs) -> dict[str | None, Any]:
    """What must agree between episodes for one spec to read them all."""
    return {
        s.name: (s.shape, s.dtype == np.uint16)
        if s.is_image
        else (s.shape, s.is_floating, s.dtype == STRINGS)
        for s in specs.values()
    }
