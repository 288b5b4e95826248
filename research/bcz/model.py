"""BC-Z (Jang et al., 2022): behaviour cloning that is told its task."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gin
import keras
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.models import AbstractT2RModel, Outputs, weighted_mean
from tensor2robot.preprocessors import AbstractPreprocessor, ImagePreprocessor
from tensor2robot.research.bcz.network import FilmResNetTorso, MultiHeadMLP
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct

GRIPPER, QUATERNION = "target_close", "quaternion"


def _huber(error: tf.Tensor, delta: float) -> tf.Tensor:
    size = tf.abs(error)
    return tf.where(size <= delta, error**2 / 2, delta * (size - delta / 2))


LOSSES: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "huber": _huber,
    "mse": lambda error, _: error**2,
}


def quaternion_product(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The rotation `second` followed by `first`, for [..., 4] quaternions in x, y, z, w order."""
    first, second = first + 0 * second, second + 0 * first
    (u, s), (v, t) = (tf.split(q, [3, 1], -1) for q in (first, second))
    scalar = s * t - tf.reduce_sum(u * v, -1, keepdims=True)
    return tf.concat([s * v + t * u + tf.linalg.cross(u, v), scalar], -1)


class Component(NamedTuple):
    """A part of an action. "quaternion" and "target_close" are special names.

    Attributes:
      name: In the specs' keys.
      size: Its length.
      is_residual: Whether labels and predictions are relative to its present value.
      weight: In the loss.
      scale: Its usual magnitude. The network works in units of this.
    """

    name: str
    size: int
    is_residual: bool = False
    weight: float = 1.0
    scale: float = 1.0

    @property
    def key(self) -> str:
        """Of its label and its raw prediction."""
        return f"{self.name}_residual" if self.is_residual else self.name

    def absolute(self, raw: tf.Tensor, present: tf.Tensor | None) -> tf.Tensor:
        """A [B, W, size] prediction as a pose. `present` is [B, size] if it is a residual."""
        if self.name == GRIPPER:
            return tf.sigmoid(raw)
        if self.name == QUATERNION:
            unit = tf.nn.l2_normalize(raw, -1)
            return unit if present is None else quaternion_product(unit, present[:, None])
        return raw if present is None else raw + present[:, None]

    def losses(self, raw: tf.Tensor, labels: tf.Tensor, name: str, delta: float) -> tf.Tensor:
        """Each number's loss: by `LOSSES[name]`, or for the gripper's logit the log loss."""
        if self.name == GRIPPER:
            return tf.nn.sigmoid_cross_entropy_with_logits(labels, raw)
        if self.name == QUATERNION:  # q and −q are one rotation.
            raw = tf.nn.l2_normalize(raw, -1)
            labels = tf.where(tf.reduce_sum(raw * labels, -1, keepdims=True) < 0, -labels, labels)
        return LOSSES[name](raw - labels, delta)


@gin.configurable
class BCZPreprocessor(ImagePreprocessor):
    """An `ImagePreprocessor` that also prepares the gripper's label.

    Args:
      input_size: Of the recorded images. None: the model's.
      binarize_gripper: Whether the label becomes g > 0.4.
      rescale_gripper: In place of that, whether it becomes max(0, (g − 0.2) / 0.8).
    """

    def __init__(
        self,
        input_size: Any = (512, 640),
        binarize_gripper: bool = True,
        rescale_gripper: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size=input_size, **kwargs)
        self._binarizes, self._rescales = binarize_gripper, rescale_gripper

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        key = f"future/{GRIPPER}"
        if labels is not None and key in labels:
            if self._rescales:
                labels[key] = tf.nn.relu((labels[key] - 0.2) / 0.8)
            elif self._binarizes:
                labels[key] = tf.cast(labels[key] > 0.4, tf.float32)
        return super()._preprocess_fn(features, labels, mode)


_ACTIONS = (("xyz", 3, True, 100.0), (QUATERNION, 4, False, 10.0), (GRIPPER, 1, False, 1.0))
_RECORD_KEYS = {
    "image": "present/image/encoded",
    f"present/{GRIPPER}": "present/sensed_close",
    "user_id": "user_int",
    "future/stop_state": "present/stop_state",
}


@gin.constants_from_enum(module="bcz")
class ConditionMode(enum.Enum):
    """How a policy is told its task."""

    ONEHOT_TASKID = 1
    LANGUAGE_EMBEDDING = 2


@gin.configurable
class BCZModel(AbstractT2RModel):
    """Predicts the next waypoints of each part of the pose, from an image and a task.

    It outputs each raw prediction under its label's name, the poses that they stand for as
    `action/<name>`, those joined as `action_trajectory`, and the first as `inference_output`.

    Args:
      state_components: What it is told of the present pose: each a (name, size).
      action_components: Each the fields of a `Component`. The default is a residual `xyz`, a
        `quaternion` and the gripper's `target_close`.
      predict_stop: Whether to predict `stop_state`, one of three classes, too.
      image_size: After preprocessing.
      num_waypoints: How many future poses a label has.
      num_past: How many past poses of each state component it is told.
      num_total_users: Above 0, it is told which of this many people is demonstrating.
      ignore_task_embedding: A baseline: the task is zeros.
      task_embedding_noise_std: Of the noise on the task in training.
      mask_stop_token: Whether the label `future/stop_token` marks waypoints that do not count.
      cond_modality: Whether the task is a `subtask_id` or a `sentence_embedding`.
      task_size: The number of ids, or the embedding's length. None: 21 or 512.
      loss_name: "huber" or "mse".
      huber_delta: Where the Huber loss turns linear.
      quaternion_penalty: The weight of a loss on a raw quaternion's length not being 1.
      stop_class_weights: In the loss of `stop_state`.
      record_keys: By the specs' paths, for records that name things otherwise.
    """

    def __init__(
        self,
        state_components: Sequence[Sequence[Any]] = (),
        action_components: Sequence[Sequence[Any]] = _ACTIONS,
        predict_stop: bool = False,
        image_size: Sequence[int] = (100, 100),
        num_waypoints: int = 1,
        num_past: int = 0,
        num_total_users: int = 0,
        ignore_task_embedding: bool = False,
        task_embedding_noise_std: float = 0.1,
        mask_stop_token: bool = False,
        cond_modality: ConditionMode = ConditionMode.ONEHOT_TASKID,
        task_size: int | None = None,
        loss_name: str = "huber",
        huber_delta: float = 1.0,
        quaternion_penalty: float = 0.01,
        stop_class_weights: Sequence[float] = (1.0, 1.0, 1.0),
        record_keys: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._states = [Component(*fields) for fields in state_components]
        self._actions = [Component(*fields) for fields in action_components]
        if not self._actions or any(c.name == GRIPPER and c.is_residual for c in self._actions):
            raise ConfigError(
                f"action_components: expected some, and a {GRIPPER} that is not a residual; found "
                f"{action_components}"
            )
        mode = check_choice("cond_modality", cond_modality, ConditionMode)
        self._reads = mode is ConditionMode.LANGUAGE_EMBEDDING
        self._task_size = task_size or (512 if self._reads else 21)
        self._predicts_stop, self._masks_stop = predict_stop, mask_stop_token
        self._image_size, self._waypoints, self._past = image_size, num_waypoints, num_past
        self._users, self._ignores_task = num_total_users, ignore_task_embedding
        self._noise, self._delta = task_embedding_noise_std, huber_delta
        self._loss_name = check_choice("loss_name", loss_name, LOSSES)
        self._quaternion_penalty, self._stop_weights = quaternion_penalty, stop_class_weights
        self._record_keys = {**_RECORD_KEYS, **(record_keys or {})}
        paths = [*self.get_feature_specification("train"), *self.get_label_specification("train")]
        for path in record_keys or ():
            check_choice("record_keys", path, paths)

    def _specs(self, shapes: Mapping[str, Sequence[int]]) -> TensorSpecStruct:
        specs = TensorSpecStruct()
        for path, shape in shapes.items():
            dtype = tf.int64 if path.endswith(("_id", "/stop_state")) else tf.float32
            name, form = self._record_keys.get(path, path), "jpeg" if path == "image" else None
            specs[path] = ExtendedTensorSpec(shape, dtype, name=name, data_format=form)
        return specs

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        known = [*self._states, *(c for c in self._actions if c.is_residual)]
        shapes = {
            "image": (*self._image_size, 3),
            **{f"present/{c.name}": (c.size,) for c in known},
        }
        if self._reads:
            shapes["sentence_embedding"] = (self._task_size,)
        else:
            shapes["subtask_id"] = (1,)
        if self._users:
            shapes["user_id"] = (1,)
        if self._past:
            shapes |= {f"past/{c.key}": (self._past, c.size) for c in self._states}
        return self._specs(shapes)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        shapes: dict[str, Any] = {
            f"future/{c.key}": (self._waypoints, c.size) for c in self._actions
        }
        if self._masks_stop:
            shapes["future/stop_token"] = (self._waypoints, 1)
        if self._predicts_stop:
            shapes["future/stop_state"] = ()
        return self._specs(shapes)

    @property
    def default_preprocessor_cls(self) -> Callable[..., AbstractPreprocessor]:
        return BCZPreprocessor

    def create_network(self) -> dict[str, Any]:
        heads = MultiHeadMLP([component.size for component in self._actions], self._waypoints)
        network = {"torso": FilmResNetTorso(), "heads": heads}
        if self._predicts_stop:
            dense = keras.layers.Dense
            network["stop"] = keras.Sequential([dense(100, "relu"), dense(3)])
        return network

    def inference_network_fn(
        self, features: Any, labels: Any, mode: str, config: Any = None, params: Any = None
    ) -> Outputs:
        task, others = self._task(features, mode), self._other_conditions(features)
        hidden = self.network["torso"](features.image, task, others, training=mode == "train")
        outputs, poses = {}, []
        for component, scaled in zip(self._actions, self.network["heads"](hidden), strict=True):
            raw = outputs[component.key] = component.scale * scaled
            present = features[f"present/{component.name}"] if component.is_residual else None
            poses.append(component.absolute(raw, present))
            outputs[f"action/{component.name}"] = poses[-1]
        if self._predicts_stop:
            outputs["stop_logits"] = self.network["stop"](hidden)
            outputs["stop_state"] = tf.nn.softmax(outputs["stop_logits"])
        trajectory = tf.concat(poses, -1)
        return outputs | {"action_trajectory": trajectory, "inference_output": trajectory[:, 0]}

    def _task(self, features: Any, mode: str) -> tf.Tensor:
        task = (
            features.sentence_embedding
            if self._reads
            else _one_hot(features, "subtask_id", self._task_size)
        )
        if mode == "train" and self._noise:
            task += tf.random.stateless_normal(
                tf.shape(task), randomness.next_seed(), 0, self._noise
            )
        return 0 * task if self._ignores_task else task

    def _other_conditions(self, features: Any) -> list[tf.Tensor]:
        parts = [features[f"present/{c.name}"] / c.scale for c in self._states]
        if self._past:
            for c in self._states:
                past = features[f"past/{c.key}"] / c.scale
                parts.append(tf.reshape(past, [-1, self._past * c.size]))
        if self._users:
            parts.append(_one_hot(features, "user_id", self._users))
        return parts

    def model_train_fn(
        self, features: Any, labels: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> tuple[tf.Tensor, Outputs]:
        counts = 1 - labels["future/stop_token"][..., 0] if self._masks_stop else None
        parts = {}
        for c in self._actions:
            raw, wanted = inference_outputs[c.key], labels[f"future/{c.key}"]
            losses = c.losses(raw, wanted, self._loss_name, self._delta)
            parts[f"{c.name}_loss"] = c.weight * weighted_mean(losses, counts)
            if c.name == QUATERNION:
                excess = tf.square(tf.reduce_sum(raw**2, -1) - 1)
                parts["quaternion_norm_loss"] = self._quaternion_penalty * tf.reduce_mean(excess)
        if self._predicts_stop:
            weighted = tf.one_hot(labels["future/stop_state"], 3) * self._stop_weights
            logs = tf.nn.log_softmax(inference_outputs["stop_logits"])
            parts["stop_loss"] = -tf.reduce_mean(tf.reduce_sum(weighted * logs, -1))
        return tf.add_n(list(parts.values())), parts

    def model_eval_fn(
        self,
        features: Any,
        labels: Any,
        inference_outputs: Outputs,
        train_loss: tf.Tensor,
        train_outputs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Outputs:
        metrics = {f"mean_{name}": loss for name, loss in train_outputs.items()}
        for c in self._actions:
            found = inference_outputs[c.key if c.name != GRIPPER else f"action/{GRIPPER}"][:, 0]
            error = tf.abs(found - labels[f"future/{c.key}"][:, 0])
            metrics[f"mean_first_{c.name}_error"] = tf.reduce_mean(error)
        return metrics


def _one_hot(features: Any, key: str, size: int) -> tf.Tensor:
    """An id out of range gives NaN, which trainers and predictors refuse, rather than no task."""
    ids = features[key]
    return tf.where((ids >= 0) & (ids < size), tf.one_hot(ids[:, 0], size), float("nan"))
