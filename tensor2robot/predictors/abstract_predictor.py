"""The predictor contract."""

import abc
import dataclasses
import importlib.util
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import ConfigError, DataError, ExportError
from tensor2robot.export.arrays import JsonSpecs, array_specs
from tensor2robot.export.demonstrations import Demonstration
from tensor2robot.export.manifest import Manifest
from tensor2robot.export.reading import check_nothing_is_lost, read_demonstrations
from tensor2robot.predictors.demonstrations import (
    Episodes,
    extend,
    read_one_task,
    read_samples,
    remove,
)
from tensor2robot.specs.array_spec import ArraySpec
from tensor2robot.specs.description import Description
from tensor2robot.specs.window import EpisodeWindow

_log = logging.getLogger(__name__)


class AbstractPredictor(abc.ABC):
    """A trained model behind NumPy arrays. Any number of threads may call it.

    Every method that teaches returns a new predictor, and leaves this one unchanged.
    """

    # The digests of the demonstrations that `drop` left out, which saving may therefore discard.
    _dropped: frozenset[str] = frozenset()

    @abc.abstractmethod
    def predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns the outputs for a batch, or for one sample, whose outputs have no batch axis.

        Args:
          features: Flat or nested. Keys that the specs lack are ignored.

        Raises:
          SpecError: If a value does not suit its spec.
          NonFiniteError: If an input or an output is NaN or infinite.
        """

    def adapt(
        self, features: Mapping[str, Any] | None = None, labels: Mapping[str, Any] | None = None
    ) -> "AbstractPredictor":
        """Returns a predictor for the task that these samples show, from the trained weights.

        Args:
          features: One row for each sample. With none, the result is the model before adapting,
            for comparison: it predicts, but no default policy acts on it.
          labels: The demonstrated actions, in the data's own units.

        Raises:
          SpecError: If a key, shape or dtype does not match the export.
          NonFiniteError: If a value, or the adapted state, is NaN or infinite.
          DataError: If adapting diverged.
          ExportError: If this predictor cannot adapt.
        """
        return self._start_over(read_samples(features, labels, self._teaching_manifest), "add")

    def adapt_to_episodes(self, episodes: Episodes, task: str | None = None) -> "AbstractPredictor":
        """Returns what `adapt` does, from whole episodes, which it windows as training did.

        Args:
          episodes: The path of recorded episodes or records, or one dict of [steps, ...] arrays
            for each episode, keyed by the specs' paths or record keys.
          task: Which task's episodes to use, if they name several.

        Raises:
          DataError: If there are no episodes, one has no steps, they are of several tasks, or
            their rate or their columns are not the model's.
        """
        demonstrations = read_one_task(episodes, self._teaching_manifest, task)
        return self._start_over(demonstrations, "add_episodes")

    def add(
        self, features: Mapping[str, Any], labels: Mapping[str, Any] | None = None
    ) -> "AbstractPredictor":
        """Returns a predictor adapted, all at once, on this one's demonstrations and one more."""
        more = read_samples(features, labels, self._teaching_manifest)
        if not more:
            raise DataError("add: expected samples, found none")
        return self.edit(more)

    def add_episodes(self, episodes: Episodes, task: str | None = None) -> "AbstractPredictor":
        """Returns what `add` does, with each episode as one more demonstration of this task."""
        return self.edit(read_one_task(episodes, self._teaching_manifest, task))

    def drop(self, index: int) -> "AbstractPredictor":
        """Returns a predictor adapted on all but `demonstrations[index]`."""
        return self.edit(drop=[index])

    def edit(
        self,
        add: Sequence[Demonstration] = (),
        drop: Sequence[int] = (),
        task: "AbstractPredictor | None" = None,
    ) -> "AbstractPredictor":
        """Adds to and drops from this predictor's demonstrations, or another `task`'s, at once."""
        task = task or self
        earlier = task.demonstrations
        kept = extend(remove(earlier, drop), add, self.adaptable_manifest)
        if not kept:
            raise DataError("A task needs a demonstration. Add another before you drop its last.")
        adapted = self.adapt_to_demonstrations(kept)
        if reordered := adapted.description.column_orders(task.description, "The edited task"):
            raise DataError(
                f"The first demonstration sets the order of the columns of {sorted(reordered)}, "
                "and the rest differ. Keep it, or teach anew and reorder the robot's columns."
            )
        adapted._dropped = task._dropped | {earlier[index].digest for index in drop}
        return adapted

    def adapt_to_demonstrations(
        self, demonstrations: Sequence[Demonstration]
    ) -> "AbstractPredictor":
        """Returns a predictor adapted on exactly these. It takes a task to a newer export."""
        raise ExportError(f"A {type(self).__name__} cannot be taught")

    def save(
        self,
        path: PathLike,
        format: str | None = None,
        *,
        keep_demonstrations: bool | None = None,
        overwrite: bool = False,
    ) -> str:
        """Writes what this predictor serves, and returns the version's folder, or the file.

        Args:
          path: A folder, which gains a version, or one file, such as `task.tflite`.
          format: As for `export_model`. None: that of the file's suffix, else this predictor's.
          keep_demonstrations: Whether to store them too, so that the task can be taught further
            and adapted again on a newer export. None: if the task at `path` has its own.
          overwrite: Whether to discard demonstrations that the file at `path` has.

        Raises:
          ExportError: If the format cannot hold the policy, it cannot be written, or it would
            discard demonstrations.
        """
        if self.manifest.lacks_task and not self.manifest.adapts:
            raise ExportError("Expected a task to save, found one with no demonstrations")
        if keep_demonstrations is None:
            keep_demonstrations = bool(self.demonstrations and read_demonstrations(path))
        if not overwrite:
            kept = {d.digest for d in self.demonstrations} if keep_demonstrations else set()
            check_nothing_is_lost(path, kept | self._dropped)
        return self._write(path, format, keep_demonstrations)

    def _write(self, path: PathLike, format: str | None, keep_demonstrations: bool) -> str:
        raise ExportError(f"A {type(self).__name__} cannot be saved")

    def seed(self, seed: int | None) -> None:  # noqa: B027
        """Restarts the noise of a model that samples, here and in what is adapted from this."""

    @abc.abstractmethod
    def restore(self) -> bool:
        """Moves to the newest version. Returns whether that is now being served."""

    def start_episode(self) -> None:  # noqa: B027
        """Swaps in a version that was held back until now. It does not wait for one."""

    def pin(self) -> "AbstractPredictor":
        """Returns a predictor that stays on the version that this one serves now."""
        return self

    @abc.abstractmethod
    def close(self) -> None:
        """Stops following and serving. Predictors adapted from this one carry on."""

    def get_feature_specification(self) -> Any:
        """Returns what `predict` takes: a `TensorSpecStruct`, or without TensorFlow, a dict."""
        return _to_richest_form(self.manifest.feature_spec)

    def get_label_specification(self) -> Any:
        """Returns the labels that go with the features, in the same form."""
        return _to_richest_form(self.manifest.label_spec)

    @property
    def feature_specs(self) -> dict[str, ArraySpec]:
        """What `predict` takes, by path. This never imports TensorFlow."""
        return array_specs(self.manifest.feature_spec)

    @property
    def label_specs(self) -> dict[str, ArraySpec]:
        """The labels, by path."""
        return array_specs(self.manifest.label_spec)

    @property
    def episode_window(self) -> EpisodeWindow | None:
        """The history and action chunk that the model was trained with."""
        return self.manifest.episode_window

    @property
    def description(self) -> Description:
        """What the robot's streams mean, from the demonstrations and the training data."""
        return self.manifest.task_description

    @property
    def report(self) -> dict[str, Any]:
        """How adapting went, such as `best_step` and `samples_used`. Empty before adapting."""
        return self.manifest.report

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        """What this task was adapted on, oldest first. A frozen policy has none."""
        return ()

    @property
    @abc.abstractmethod
    def manifest(self) -> Manifest:
        """Describes `predict`. Raises `ExportError` if nothing is loaded."""

    @property
    def adaptable_manifest(self) -> Manifest:
        """Describes `adapt`. Raises `ExportError`, with the reason, if there is none."""
        raise ExportError(f"A {type(self).__name__} cannot be taught")

    @property
    @abc.abstractmethod
    def can_adapt(self) -> bool:
        """Whether `adapt` works."""

    @property
    @abc.abstractmethod
    def global_step(self) -> int:
        """The training step of the weights. -1 before anything is loaded."""

    @property
    @abc.abstractmethod
    def model_version(self) -> int:
        """The version's number, or the step if it has none. -1 before anything is loaded."""

    @property
    @abc.abstractmethod
    def model_path(self) -> str:
        """Where the weights came from."""

    @property
    def _teaching_manifest(self) -> Manifest:
        """New frames come from the cameras that this task acts with."""
        return dataclasses.replace(self.adaptable_manifest, description=self.description)

    def _start_over(self, new: Sequence[Demonstration], instead: str) -> "AbstractPredictor":
        adapted = self.adapt_to_demonstrations(new)
        if count := len(self.demonstrations):
            _log.warning(
                "Adapting starts afresh, without this task's %d demonstration(s). To keep them, "
                "call %s().",
                count,
                instead,
            )
        return adapted

    def __enter__(self) -> "AbstractPredictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def to_demonstrations(items: Any) -> tuple[Demonstration, ...]:
    """Raises `ConfigError` for anything but demonstrations."""
    found = tuple(items) if np.iterable(items) else (items,)
    for item in found:
        if not isinstance(item, Demonstration):
            raise ConfigError(
                f"Expected a predictor's demonstrations, found a {type(item).__name__}. For "
                "arrays or a path, call adapt_to_episodes."
            )
    return found


def _to_richest_form(specs: JsonSpecs) -> Any:
    if importlib.util.find_spec("tensorflow") is None:
        return array_specs(specs)
    from tensor2robot.specs import specs_from_json

    return specs_from_json(specs)
