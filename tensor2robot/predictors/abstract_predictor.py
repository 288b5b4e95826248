"""The predictor contract."""

import abc
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor2robot._files import PathLike
from tensor2robot.export.array_spec import ArraySpec, JsonSpecs, array_specs
from tensor2robot.export.manifest import Manifest
from tensor2robot.predictors.demonstrations import episodes_to_samples
from tensor2robot.specs.window import EpisodeWindow


class AbstractPredictor(abc.ABC):
    """A trained model behind NumPy arrays. Any number of threads may call it."""

    @abc.abstractmethod
    def predict(self, features: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Returns the outputs for a batch, or for one sample, whose outputs have no batch axis.

        `features` is flat or nested, and keys that the specs lack are ignored. A value that does
        not suit its spec raises `SpecError`; NaN or infinity, in or out, `NonFiniteError`.
        """

    @abc.abstractmethod
    def adapt(
        self, features: Mapping[str, Any] | None = None, labels: Mapping[str, Any] | None = None
    ) -> "AbstractPredictor":
        """Returns a new predictor for the task that these samples show. This one is unchanged.

        The samples lie along axis 0. There may be any number; with none, the result is the policy
        before adapting. Adapting always starts from the trained weights.
        """

    def adapt_to_episodes(
        self, episodes: PathLike | Iterable[Mapping[str, Any]], task: str | None = None
    ) -> "AbstractPredictor":
        """Like `adapt`, on whole episodes of any lengths, which it windows as training did.

        Args:
          episodes: Recorded episodes or records (reading them needs TensorFlow), or one dict of
            [steps, ...] arrays for each episode, keyed by the specs' paths or record keys.
          task: Which task's recorded episodes to use, if there are several.
        """
        return self.adapt(*episodes_to_samples(episodes, self._adaptable_manifest, task))

    @abc.abstractmethod
    def save(self, path: PathLike, format: str | None = None) -> str:
        """Writes what this predictor serves: after `adapt`, that task's frozen policy.

        Args:
          path: A folder, which gets a new version, or a file name that ends in `.tflite`.
          format: "savedmodel" or "litert". None: LiteRT for such a file, else this predictor's own.

        Returns:
          The version's folder, or the file.
        """

    @abc.abstractmethod
    def restore(self) -> bool:
        """Moves to the newest version, and returns whether that is now being served."""

    def start_episode(self) -> None:  # noqa: B027
        """Swaps in a version that `swap_between_episodes` held back. It does not wait for one."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops following and serving. Predictors adapted from this one carry on."""

    def assert_is_loaded(self) -> None:
        """Raises `ExportError` unless there is a model to serve."""
        _ = self._manifest

    def get_feature_specification(self) -> Any:
        """What `predict` takes: a `TensorSpecStruct`, or `feature_specs` without TensorFlow."""
        return _richest(self._manifest.feature_spec)

    def get_label_specification(self) -> Any:
        """The labels that go with the features, in the same form."""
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

    def __enter__(self) -> "AbstractPredictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _richest(specs: JsonSpecs) -> Any:
    if importlib.util.find_spec("tensorflow") is None:
        return array_specs(specs)
    from tensor2robot.specs import specs_from_json

    return specs_from_json(specs)
