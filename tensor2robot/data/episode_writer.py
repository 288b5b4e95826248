"""Recording episodes from a control loop. It needs no TensorFlow."""

import concurrent.futures
import logging
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor2robot._internal import fs
from tensor2robot._internal.fs import PathLike
from tensor2robot.data import descriptions, encoding, sidecars
from tensor2robot.data.episode_buffer import EpisodeBuffer
from tensor2robot.data.schema import TASK
from tensor2robot.data.storage import (
    FLOATS,
    STRINGS,
    Specs,
    describe,
    is_floating,
    is_image,
    known_size,
    named_specs,
)
from tensor2robot.data.writers import Shard, claim, writing
from tensor2robot.errors import DataError, check_choice
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description

PREFIX = "episode-"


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
        self._description = descriptions.to_description(description)
        self._stored = self._read_specs()
        self._has_given_specs = step_spec is not None
        self._specs = self._stored if step_spec is None else self._checked(named_specs(step_spec))
        self._pool = concurrent.futures.ThreadPoolExecutor(2, "EpisodeWriter")
        self._episode: EpisodeBuffer | None = None
        self._orders = self._merge_descriptions()[1]
        # The steps so far of each float32 key that may yet turn out to need float64.
        self._floats: dict[str, list[np.ndarray]] = {}

    @property
    def step_spec(self) -> dict[str, ArraySpec]:
        """The specs of the steps that the folder holds, by record key. Empty in a new folder."""
        return dict(self._stored)

    def start_episode(self, task: str = "") -> None:
        """Opens an episode.

        Args:
          task: The name of its task.

        Raises:
          DataError: If an episode is open already.
        """
        if self._episode is not None:
            raise DataError("An episode is open already. Call end_episode(keep=...) first.")
        if not isinstance(task, str | bytes):
            raise DataError(f"task: expected a name as text, found {task!r}")
        name = task.encode(errors="backslashreplace") if isinstance(task, str) else task
        self._episode = EpisodeBuffer(name, self._pool, self._jpeg_quality)

    def add_step(self, step: Mapping[str, Any]) -> None:
        """Adds one step to the open episode. A step that is refused changes nothing.

        Args:
          step: Arrays, numbers, text or encoded images by key. Dicts may be nested.

        Raises:
          DataError: If it is unlike the other steps, or would make the episode too large to read.
        """
        self._add("add_step", encoding.flatten_values(step), is_block=False)

    def add_steps(self, steps: Mapping[str, Any]) -> None:
        """Adds many steps at once, which is quicker. Steps that are refused change nothing.

        Args:
          steps: Under each key, an array or a list with one entry for each step.

        Raises:
          DataError: As `add_step` does, and if the keys have different numbers of steps.
        """
        values = encoding.flatten_values(steps)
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
        path = self._write(episode.to_record()) if keep and episode.num_steps else None
        self._episode, self._floats = None, {}
        if not self._has_given_specs:
            self._specs = self._stored
        return path

    def close(self) -> None:
        """Stops the threads. An episode that was never ended is discarded, with a warning."""
        if self._episode is not None and (count := self._episode.num_steps):
            logging.getLogger("tensor2robot").warning(
                f"{self.folder}: discarding {count} steps of an episode never ended"
            )
        self._episode = None
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> "EpisodeWriter":
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _open_episode(self, method: str) -> EpisodeBuffer:
        if self._episode is None:
            raise DataError(f"{method} needs an open episode. Call start_episode(task=...) first.")
        return self._episode

    def _add(self, method: str, values: dict[str, Any], is_block: bool) -> None:
        episode = self._open_episode(method)
        if not self._specs:  # Another writer may have begun the folder since this one was made.
            self._specs = self._stored = self._read_specs()
        specs = self._specs or self._checked(
            {key: self._infer(key, v[0] if is_block else v) for key, v in values.items()}
        )
        where = f"{self.folder}, step {episode.num_steps} of the open episode"
        arrays = encoding.to_arrays(specs, values, where, is_block)
        if not self._has_given_specs and (extras := [key for key in values if key not in specs]):
            raise DataError(f"{where}: expected the keys {list(specs)}, found also {extras}")
        arrays = arrays if is_block else {key: array[None] for key, array in arrays.items()}
        if not episode.num_steps:
            by_name = {str(spec.name): spec for spec in specs.values()}
            descriptions.check_sizes(self._description, by_name, self.folder)
            self._orders = self._merge_descriptions()[1]
        for key, array in arrays.items():
            if order := self._orders.get(str(specs[key].name)):
                arrays[key] = descriptions.reorder_columns(array, order)
        is_undecided = not self._stored and not self._has_given_specs
        redo = {}
        for key in encoding.rounded_keys(specs, arrays):
            if is_undecided:
                specs = specs | {key: _exact(specs[key])}
                redo[key] = np.concatenate([*self._floats.get(key, []), arrays[key][:0]])
            else:
                encoding.warn_of_rounding(self.folder, key)
        count = len(next(iter(values.values()))) if is_block and values else 1
        episode.add(specs, arrays, count, redo)
        self._specs = specs
        for key, array in arrays.items() if is_undecided else ():
            if specs[key].dtype == FLOATS:
                self._floats.setdefault(key, []).append(array)

    def _infer(self, key: str, value: Any) -> ArraySpec:
        spec = encoding.infer_spec(key, value, self._image_format)
        is_wide = spec.dtype == FLOATS and np.asarray(value).dtype.itemsize > FLOATS.itemsize
        return _exact(spec) if is_wide and self._exact_floats else spec

    def _merge_descriptions(self) -> tuple[Description, descriptions.Orders]:
        """The folder's description with this writer's, and how to reorder this writer's columns."""
        where = f"{self.folder} holds other episodes"
        stored = sidecars.read_description(self.folder)
        merged, orders = descriptions.merge_descriptions({where: self._description}, stored)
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

    def _checked(self, specs: Specs) -> Specs:
        """The specs to write by: these, stored as the folder's episodes are."""
        names = [str(spec.name) for spec in specs.values()]
        if not names or TASK in names or not all(name and _is_utf8(name) for name in names):
            raise DataError(
                f"Expected a step to have keys of text, none empty and none of them {TASK!r}, "
                f"which start_episode sets; found {names}"
            )
        # A list in a record holds float32 alone.
        specs = {
            key: (_exact(s) if s.dtype == np.float64 and not s.data_format else s).replace(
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

    def _write(self, record: bytes) -> str:
        with writing(self.folder):
            if not self._stored:
                self._declare()
            self._store_description()
            shard = Shard(self._path())
            shard.write(record)
            shard.close()
            while not claim(shard.partial_path, self._path()):  # Another writer took the number.
                self._next_number += 1
        path = self._path()
        self._next_number += 1
        self.num_episodes += 1
        return path

    def _declare(self) -> None:
        """Writes the sidecar, or checks against the one that another writer has written since."""
        steps = {str(s.name): s.replace(name=None, is_sequence=True) for s in self._specs.values()}
        draft = os.path.join(self.folder, f".{uuid.uuid4().hex[:8]}.tmp")
        sidecars.write_sidecar(
            draft, PREFIX, {TASK: ArraySpec((), STRINGS), **steps}, **self._description.to_json()
        )
        claim(*(os.path.join(folder, sidecars.SIDECAR) for folder in (draft, self.folder)))
        fs.remove(draft)
        self._stored = self._read_specs()
        try:
            if self._checked(self._specs) != self._specs:
                raise self._cannot_join(self._specs)
        except DataError:
            self._stored = {}  # So that trying again checks again.
            raise

    def _path(self) -> str:
        return os.path.join(self.folder, f"{PREFIX}{self._next_number:06d}.tfrecord")


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _exact(spec: ArraySpec) -> ArraySpec:
    """Stores floats as float64, where raw bytes can hold the shape."""
    if None in spec.shape or not known_size(spec.shape) or spec.varlen_default_value is not None:
        return spec
    return spec.replace(dtype=np.float64, data_format="raw")


def _stored_as(spec: ArraySpec, stored: ArraySpec) -> ArraySpec:
    spec = spec.replace(is_optional=spec.is_optional and stored.is_optional)
    return (
        spec if is_image(spec) else spec.replace(dtype=stored.dtype, data_format=stored.data_format)
    )


def _layout(specs: Specs) -> dict[str | None, Any]:
    """What must agree between episodes for one spec to read them all."""
    return {
        s.name: (s.shape, s.dtype == np.uint16)
        if is_image(s)
        else (s.shape, is_floating(s), s.dtype == STRINGS)
        for s in specs.values()
    }
