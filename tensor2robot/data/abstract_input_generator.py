"""The input generator contract."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import gin
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.data.streams import plain
from tensor2robot.errors import ConfigError, T2RError
from tensor2robot.specs import Description, EpisodeWindow

Params = Mapping[str, Any] | None

_PREPROCESSING = 0x0DA7A  # Keeps these draws apart from the model's, which share the run's seed.


def check_batch_size(batch_size: Any) -> int:
    """Returns `batch_size` if it is one."""
    if isinstance(batch_size, bool) or not hasattr(batch_size, "__index__") or batch_size < 1:
        raise ConfigError(f"batch_size: expected a whole number above 0, found {batch_size!r}")
    return int(batch_size)


def get_batch_size(params: Params, batch_size: int) -> int:
    """Returns the batch size that a trainer put in `params`, or else `batch_size`."""
    return check_batch_size((params or {}).get("batch_size") or batch_size)


class Request(NamedTuple):
    """What `mode` and `params` ask of `create_dataset`, with the defaults filled in."""

    is_training: bool
    batch_size: int
    seed: int
    start_step: int
    drop_remainder: bool


@gin.configurable
class AbstractInputGenerator(abc.ABC):
    """Makes batches for a model. A subclass writes `create_dataset`.

    Args:
      batch_size: The number of samples in a batch.
    """

    def __init__(self, batch_size: int = 32) -> None:
        self._batch_size = check_batch_size(batch_size)
        self._feature_spec: Any = None
        self._label_spec: Any = None
        self._preprocess_fn: Callable[..., Any] | None = None
        self._expected_description = Description()
        self.episode_window: EpisodeWindow | None = None

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._batch_size = check_batch_size(batch_size)

    @abc.abstractmethod
    def create_dataset(self, mode: str, params: Params = None) -> tf.data.Dataset:
        """Returns batches of (features, labels) in the in-specs.

        In "train" they are endless, full, and a function of `params["seed"]`; with
        `params["start_step"] = n` they start at batch n of that same stream, which is how a run
        resumes. In other modes they are one ordered pass, whose last batch may be short unless
        `params["drop_remainder"]`. `params["batch_size"]` overrides the generator's.
        """

    def set_specification_from_model(self, t2r_model: Any, mode: str) -> None:
        """Takes the in-specs, preprocessing, episode window and description from a model."""
        preprocessor = t2r_model.preprocessor
        self._feature_spec = preprocessor.get_in_feature_specification(mode)
        self._label_spec = preprocessor.get_in_label_specification(mode)
        self._preprocess_fn = functools.partial(preprocessor.preprocess, mode=mode)
        self.episode_window = getattr(t2r_model, "episode_window", None)
        self._expected_description = getattr(t2r_model, "description", None) or Description()

    def set_feature_specifications(self, feature_spec: Any) -> None:
        """Sets the features' in-specs, where there is no model."""
        self._feature_spec = feature_spec

    def set_label_specifications(self, label_spec: Any) -> None:
        """Sets the labels' in-specs, where there is no model."""
        self._label_spec = label_spec

    def set_preprocess_fn(self, preprocess_fn: Callable[..., Any] | None) -> None:
        """Sets the function from a batch's (features, labels) to what the model takes."""
        self._preprocess_fn = preprocess_fn

    def prepare(self, model_dir: str, is_chief: bool = True) -> None:  # noqa: B027
        """Saves or reloads whatever must stay the same for a whole run. Trainers call it first.

        Args:
          model_dir: The run's folder.
          is_chief: Whether this process is the one that writes there.
        """

    def create_dataset_input_fn(self, mode: str) -> Callable[..., tf.data.Dataset]:
        """Returns `fn(params=None)`, which gives `create_dataset`, preprocessed and prefetched."""
        self._check_specs()
        preprocess_fn = self._preprocess_fn

        def input_fn(params: Params = None) -> tf.data.Dataset:
            dataset = self.create_dataset(mode, params)
            if preprocess_fn is not None:
                dataset = _preprocess(dataset, preprocess_fn, self.resolve_params(mode, params))
            return dataset.prefetch(2)

        return input_fn

    def describe(self) -> Description:
        """Returns what the batches' streams mean, by record key. Checkpoints keep it.

        That is the model's description, filled in from the data's. Data whose columns are in
        another order is reordered, and data that disagrees in other ways raises a `DataError`.
        """
        return self._expected_description

    def fit_batches(self) -> Iterable[tuple[Any, Any]]:
        """Returns one finite pass over the training data in the in-specs, to fit statistics to."""
        return self.create_dataset("eval")

    def explain_failure(self, error: tf.errors.OpError) -> T2RError | None:
        """Returns, however slowly, why fetching a batch failed. None: the data is not why."""
        return None

    def _check_specs(self) -> None:
        if self._feature_spec is None:
            raise ConfigError(
                f"{type(self).__name__} has no specs yet. Call "
                "set_specification_from_model(model, mode) first."
            )

    def resolve_params(self, mode: str, params: Params) -> Request:
        """Returns what `create_dataset` was asked for, with the defaults filled in."""
        if mode not in ("train", "eval", "infer"):
            raise ConfigError(f"mode: expected 'train', 'eval' or 'infer', found {mode!r}")
        self._check_specs()
        params, is_training = params or {}, mode == "train"
        return Request(
            is_training=is_training,
            batch_size=get_batch_size(params, self._batch_size),
            seed=int(params.get("seed") or 0) % 2**62,
            start_step=int(params.get("start_step") or 0) if is_training else 0,
            drop_remainder=is_training or bool(params.get("drop_remainder")),
        )


def _preprocess(
    dataset: tf.data.Dataset, preprocess_fn: Callable[..., Any], request: Request
) -> tf.data.Dataset:
    def preprocess(index: tf.Tensor, batch: Any) -> Any:
        features, labels = batch if isinstance(batch, tuple) else (batch, None)
        with randomness.seed_scope(request.seed, _PREPROCESSING, index):
            return preprocess_fn(features, labels)

    numbered = dataset.enumerate(request.start_step)
    try:
        return numbered.map(plain(preprocess), tf.data.AUTOTUNE, deterministic=True)
    except tf.errors.OperatorNotAllowedInGraphError:
        # It branches on a tensor, which needs AutoGraph.
        return numbered.map(preprocess, tf.data.AUTOTUNE, deterministic=True)
