"""The predictor contract."""

import abc
import importlib.util
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensor2robot._internal.fs import PathLike
from tensor2robot.errors import DataError, ExportError
from tensor2robot.export.array_spec import ArraySpec, JsonSpecs, array_specs
from tensor2robot.export.manifest import Manifest
from tensor2robot.predictors.demonstrations import Demonstration, without
from tensor2robot.predictors.episodes import Episodes, from_samples, one_task
from tensor2robot.specs.window import EpisodeWindow

_log = logging.getLogger("tensor2robot")


class AbstractPredictor(abc.ABC):
    """A trained model behind NumPy arrays. Any number of threads may call it.

    Every method that teaches returns a new predictor, and leaves this one unchanged.
    """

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
        """Returns a predictor for the task that these samples show.

        It starts from the trained weights, and warns if that discards earlier demonstrations.

        Args:
          features: One row for each sample. With none, the result is the policy before adapting.
          labels: The demonstrated actions, in the data's own units.

        Raises:
          SpecError: If a key, shape or dtype does not match the export.
          NonFiniteError: If a value, or the adapted state, is NaN or infinite.
          ExportError: If this predictor cannot adapt.
        """
        return self._start_over(from_samples(features, labels, self.adaptable_manifest), "add")

    def adapt_to_episodes(self, episodes: Episodes, task: str | None = None) -> "AbstractPredictor":
        """Returns what `adapt` does, from whole episodes, which it windows as training did.

        Args:
          episodes: The path of recorded episodes or records, or one dict of [steps, ...] arrays
            for each episode, keyed by the specs' paths or record keys.
          task: Which task's episodes to use, if they name several.

        Raises:
          DataError: If there are no episodes, one has no steps, or they are of several tasks.
        """
        return self._start_over(one_task(episodes, self.adaptable_manifest, task), "add_episodes")

    def add(
        self, features: Mapping[str, Any], labels: Mapping[str, Any] | None = None
    ) -> "AbstractPredictor":
        """Returns a predictor adapted, all at once, on this one's demonstrations and one more.

        Args:
          features: As for `adapt`.
          labels: As for `adapt`.

        Raises:
          DataError: If there are no samples. Otherwise, as `adapt` does.
        """
        if not (more := from_samples(features, labels, self.adaptable_manifest)):
            raise DataError("add: expected samples, found none")
        return self.adapt_to_demonstrations([*self.demonstrations, *more])

    def add_episodes(self, episodes: Episodes, task: str | None = None) -> "AbstractPredictor":
        """Returns what `add` does, with each episode as one more demonstration.

        Args:
          episodes: As for `adapt_to_episodes`.
          task: As for `adapt_to_episodes`.
        """
        more = one_task(episodes, self.adaptable_manifest, task)
        return self.adapt_to_demonstrations([*self.demonstrations, *more])

    def drop(self, index: int) -> "AbstractPredictor":
        """Returns a predictor adapted on all of this one's demonstrations but one.

        Args:
          index: Its position in `demonstrations`. -1 is the last.

        Raises:
          ConfigError: If there is no such demonstration.
        """
        return self.adapt_to_demonstrations(without(self.demonstrations, [index]))

    def adapt_to_demonstrations(
        self, demonstrations: Sequence[Demonstration]
    ) -> "AbstractPredictor":
        """Returns a predictor adapted on exactly these. It takes a task to a newer export.

        Args:
          demonstrations: Another predictor's `demonstrations`, or some of them.

        Raises:
          SpecError: If they do not match this export's specs.
          ExportError: If this predictor cannot adapt.
        """
        raise ExportError(f"A {type(self).__name__} cannot be taught")

    @abc.abstractmethod
    def save(
        self, path: PathLike, format: str | None = None, *, keep_demonstrations: bool = False
    ) -> str:
        """Writes what this predictor serves: after adapting, that task's policy.

        Args:
          path: A folder, which gains a version, or one file, such as `task.tflite`.
          format: As for `export_model`. None: that of the file's suffix, else this predictor's.
          keep_demonstrations: Whether to store them too, so that the task can be taught further
            and adapted again on a newer export. Otherwise the policy is frozen.

        Returns:
          The version's folder, or the file.

        Raises:
          ExportError: If the format cannot hold the policy, or it cannot be written.
        """

    def seed(self, seed: int | None) -> None:  # noqa: B027
        """Restarts the noise of a model that samples its actions.

        Args:
          seed: Predictors adapted from this one start from it too. None: an unpredictable one.
        """

    @abc.abstractmethod
    def restore(self) -> bool:
        """Moves to the newest version. Returns whether that is now being served."""

    def start_episode(self) -> None:  # noqa: B027
        """Swaps in a version that `swap_between_episodes` held back. It does not wait for one."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops following and serving. Predictors adapted from this one carry on."""

    def assert_is_loaded(self) -> None:
        """Raises `ExportError` unless there is a model to serve."""
        _ = self._manifest

    def get_feature_specification(self) -> Any:
        """Returns what `predict` takes: a `TensorSpecStruct`, or without TensorFlow, a dict."""
        return _richest(self._manifest.feature_spec)

    def get_label_specification(self) -> Any:
        """Returns the labels that go with the features, in the same form."""
        return _richest(self._manifest.label_spec)

    @property
    def feature_specs(self) -> dict[str, ArraySpec]:
        """What `predict` takes, by path. This never imports TensorFlow."""
        return array_specs(self._manifest.feature_spec)

    @property
    def label_specs(self) -> dict[str, ArraySpec]:
        """The labels, likewise."""
        return array_specs(self._manifest.label_spec)

    @property
    def episode_window(self) -> EpisodeWindow | None:
        """The history and action chunk that the model was trained with."""
        return self._manifest.episode_window

    @property
    def report(self) -> dict[str, Any]:
        """How adapting went, such as `diverged` and `best_step`. Empty before adapting."""
        return dict((self._manifest.adapted_on or {}).get("report", {}))

    @property
    def demonstrations(self) -> tuple[Demonstration, ...]:
        """What this task was adapted on, oldest first. A frozen policy has none."""
        return ()

    @property
    def manifest(self) -> Manifest:
        """Describes `predict`. Raises `ExportError` if nothing is loaded."""
        return self._manifest

    @property
    def adaptable_manifest(self) -> Manifest:
        """Describes `adapt`. Raises `ExportError`, with the reason, if there is none."""
        return self._adaptable_manifest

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
    @abc.abstractmethod
    def _manifest(self) -> Manifest:
        """Describes `predict`. Raises if nothing is loaded."""

    @property
    @abc.abstractmethod
    def _adaptable_manifest(self) -> Manifest:
        """Describes `adapt`. Raises if there is none."""

    def _start_over(self, new: Sequence[Demonstration], instead: str) -> "AbstractPredictor":
        adapted = self.adapt_to_demonstrations(new)
        if count := len(self.demonstrations):
            _log.warning(
                "Adapting starts afresh, so it discards this task's %s. To keep %s, call %s().",
                *((f"{count} demonstrations", "them") if count > 1 else ("demonstration", "it")),
                instead,
            )
        return adapted

    def __enter__(self) -> "AbstractPredictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _richest(specs: JsonSpecs) -> Any:
    if importlib.util.find_spec("tensorflow") is None:
        return array_specs(specs)
    from tensor2robot.specs import specs_from_json

    return specs_from_json(specs)
