"""The grasping critic, and its Q-learning: lagged Bellman targets, and a search to act."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import ConfigError, check_choice
from tensor2robot.models import CriticModel, Gradients, Outputs, log_loss
from tensor2robot.preprocessors import ImagePreprocessor, flip_examples
from tensor2robot.research.qtopt.networks import GraspingNetwork
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, copy_tensorspec

_ACTION_SIZES = {
    "world_vector": 3,
    "vertical_rotation": 2,
    "close_gripper": 1,
    "open_gripper": 1,
    "terminate_episode": 1,
    "gripper_closed": 1,
    "height_to_bottom": 1,
}


def vector_specs(sizes: Mapping[str, int]) -> TensorSpecStruct:
    """A float spec for each name, in alphabetical order, with that name as its record key."""
    return TensorSpecStruct(
        (name, ExtendedTensorSpec((sizes[name],), tf.float32, name=name)) for name in sorted(sizes)
    )


def join_inputs(state: Any, actions: tf.Tensor) -> tf.Tensor:
    """[B or 1, A, size] actions, each after the state's vectors: [B, A, more]."""
    ones = tf.ones([tf.shape(state["image"])[0], actions.shape[1], 1])
    vectors = [state[key][:, None] for key in sorted(state) if key != "image"]
    return tf.concat([ones * part for part in (*vectors, actions)], -1)


@gin.configurable
class GraspingCritic(CriticModel):
    """Predicts the probability of success, `q_predicted`. The defaults are the paper's records.

    Args:
      image_size: After preprocessing.
      action_sizes: The length of each part of an action, by its record key.
      state_sizes: The length of each vector that is sensed beside the image.
      network_cls: Makes the `GraspingNetwork`.
    """

    def __init__(
        self,
        image_size: Sequence[int] = (472, 472),
        action_sizes: Mapping[str, int] = _ACTION_SIZES,
        state_sizes: Mapping[str, int] | None = None,
        network_cls: Callable[[], Any] = GraspingNetwork,
        loss_function: Callable[..., tf.Tensor] = log_loss,
        **kwargs: Any,
    ) -> None:
        super().__init__(loss_function=loss_function, **kwargs)
        self._image_size, self._network_cls = image_size, network_cls
        self._action_sizes, self._state_sizes = action_sizes, state_sizes or {}

    def get_state_specification(self) -> TensorSpecStruct:
        specs, shape = vector_specs(self._state_sizes), (*self._image_size, 3)
        specs.image = ExtendedTensorSpec(shape, tf.float32, name="image_1", data_format="jpeg")
        return specs

    def get_action_specification(self) -> TensorSpecStruct:
        return vector_specs(self._action_sizes)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        return TensorSpecStruct(reward=ExtendedTensorSpec((1,), tf.float32, name="grasp_success"))

    def create_network(self) -> dict[str, Any]:
        return {"q": self._network_cls()}

    def q_func(self, features: Any, mode: str, params: Any = None) -> dict[str, tf.Tensor]:
        actions = tf.concat([features.action[key] for key in sorted(self._action_sizes)], -1)
        vectors = join_inputs(
            features.state, actions if len(actions.shape) == 3 else actions[:, None]
        )
        logits = self.network["q"](features.state.image, vectors, training=mode == "train")
        return {"q_predicted": tf.sigmoid(logits)}


@gin.configurable(denylist=["score", "size", "seed"])
def cross_entropy_search(
    score: Callable[[tf.Tensor], tf.Tensor],
    size: int,
    seed: Any,
    num_samples: int = 64,
    num_elites: int = 6,
    num_iterations: int = 2,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each example's best action in [−1, 1], [B, size], and its score, [B].

    Args:
      score: Takes actions of [B, samples, size], or at first of [1, samples, size], and returns
        [B, samples]. Examples share their noise, so a result does not depend on the batch.
      size: The length of an action.
      seed: Two integers.
      num_samples: In each iteration. The first draws them uniformly.
      num_elites: The best of those, whose Gaussian the next iteration draws from.
      num_iterations: How often `score` is called.
    """
    if not 1 <= num_elites <= num_samples or num_iterations < 1:
        raise ConfigError(
            "cross_entropy_search: expected 1 ≤ num_elites ≤ num_samples and an iteration, found "
            f"{num_elites}, {num_samples} and {num_iterations}"
        )
    actions = tf.random.stateless_uniform([1, num_samples, size], seed, -1, 1)
    noises = tf.random.stateless_normal([num_iterations, num_samples - 1, size], tf.add(seed, 1))
    for iteration in range(num_iterations):
        scores = score(actions)
        best, order = tf.math.top_k(scores, num_elites)
        elites = tf.gather(actions + tf.zeros_like(scores)[..., None], order, batch_dims=1)
        mean, variance = tf.nn.moments(elites, 1, keepdims=True)
        drawn = tf.clip_by_value(mean + tf.sqrt(variance) * noises[iteration], -1, 1)
        actions = tf.concat([elites[:, :1], drawn], 1)  # So the best score never falls.
    return elites[:, 0], best[:, 0]


@gin.configurable
class QTOptModel(GraspingCritic):
    """Fits Q(s, a) to r + γ (1 − done) min(Q₁, Q₂)(s′, a′), where CEM finds the a′ that Q₁ likes.

    Q₁ is a moving average of the network, and Q₂ of Q₁. A record is a transition: the next state's
    keys start with `next/`. Actions are scaled to [−1, 1], and rewards are from 0 to 1.
    An episode that was only cut short still bootstraps. So where records have the bool
    `terminated`, as `t2r collect` writes it, that stands for `done`.

    An export takes a state alone. It returns the best `action/<name>`, their concatenation in
    alphabetical order as `inference_output`, and its `q_predicted`. That search is in the gin scope
    `acting`, so it can be wider than training's.

    Args:
      discount: γ.
      lag_decay: Of both moving averages. At step t it is at most t / (t + 9).
      binary_actions: The parts of an action that are −1 or 1.
    """

    def __init__(
        self,
        discount: float = 0.9,
        lag_decay: float = 0.9999,
        binary_actions: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._discount, self._decay = discount, lag_decay
        self._sizes = dict(sorted(self._action_sizes.items()))
        binary = [check_choice("binary_actions", name, self._sizes) for name in binary_actions]
        self._is_binary = np.repeat([n in binary for n in self._sizes], list(self._sizes.values()))

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        state = self.get_state_specification()
        if mode == "infer":
            return TensorSpecStruct(state=state)
        action, following = self.get_action_specification(), copy_tensorspec(state, prefix="next")
        return TensorSpecStruct(state=state, action=action, next_state=following)

    def get_label_specification(self, mode: str) -> TensorSpecStruct:
        specs = super().get_label_specification(mode)
        specs.done = ExtendedTensorSpec((1,), tf.float32, name="done")
        specs.terminated = ExtendedTensorSpec((), tf.bool, name="terminated", is_optional=True)
        return specs

    def create_network(self) -> dict[str, Any]:
        lagged = [self._network_cls(), self._network_cls()]
        for network in lagged:
            network.trainable = False
        return super().create_network() | {"lagged": lagged, "lag": StepCounter()}

    def q_func(self, features: Any, mode: str, params: Any = None) -> Outputs:
        if mode != "infer":
            return super().q_func(features, mode, params)
        with gin.config_scope("acting"):
            action, logit = self._best(self.network["q"], features.state, tf.constant([0, 0]))
        parts = zip(self._sizes, tf.split(action, list(self._sizes.values()), -1), strict=True)
        outputs = {"inference_output": action, "q_predicted": tf.sigmoid(logit)[:, None]}
        return outputs | {f"action/{name}": part for name, part in parts}

    def bellman_targets(self, next_state: Any, reward: tf.Tensor, done: tf.Tensor) -> tf.Tensor:
        """Returns the [B, 1] targets of Q(s, a), from `next_state`, `reward` and `done`."""
        first, second = self.network["lagged"]
        action, logit = self._best(first, next_state, randomness.next_seed())
        other = second(
            next_state["image"], join_inputs(next_state, action[:, None]), training=False
        )
        value = tf.sigmoid(tf.minimum(logit[:, None], other))
        targets = reward + self._discount * (1 - done) * value
        return tf.stop_gradient(tf.clip_by_value(targets, 0, 1))

    def loss_fn(self, features: Any, labels: Any, inference_outputs: Outputs) -> tf.Tensor:
        terminated = labels.get("terminated")
        done = labels.done if terminated is None else tf.cast(terminated, tf.float32)[:, None]
        targets = self.bellman_targets(features.next_state, labels.reward, done)
        return super().loss_fn(features, TensorSpecStruct(reward=targets), inference_outputs)

    def compute_gradients(self, features: Any, labels: Any) -> Gradients:
        found = super().compute_gradients(features, labels)
        values = {path: tf.convert_to_tensor(v) for path, v in self.named_variables.items()}
        count = values["lag/count"]
        decay = tf.minimum(self._decay, count / (count + 9))
        updates = {**found.updates, "lag/count": count + 1}
        for name in [path.removeprefix("q/") for path in values if path.startswith("q/")]:
            followed = values[f"q/{name}"]
            for path in (f"lagged/0/{name}", f"lagged/1/{name}"):
                followed = updates[path] = decay * values[path] + (1 - decay) * followed
        return found._replace(updates=updates)

    def _best(self, network: Any, state: Any, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        def rounded(actions: tf.Tensor) -> tf.Tensor:
            return tf.where(self._is_binary, tf.where(actions > 0, 1.0, -1.0), actions)

        def score(actions: tf.Tensor) -> tf.Tensor:
            return network.score(maps, join_inputs(state, rounded(actions)))

        maps = network.encode(state["image"])
        action, logit = cross_entropy_search(score, len(self._is_binary), seed)
        return rounded(action), logit


class StepCounter(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)


@gin.configurable
class MirroringPreprocessor(ImagePreprocessor):
    """In training, mirrors half of `GraspEnv`'s transitions across, and half up and down."""

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        if mode == "train":
            size = tf.shape(features["state/image"])[0]
            flips = tf.random.stateless_uniform([size, 2], randomness.next_seed()) < 0.5
            for key in ("state/image", "next_state/image"):
                for flip, axis in zip(tf.unstack(flips, axis=1), (2, 1), strict=True):
                    features[key] = flip_examples(features[key], flip, axis)
            signs = tf.where(flips, -1.0, 1.0)
            features["action/world_vector"] *= tf.pad(signs, [[0, 0], [0, 1]], constant_values=1)
            features["action/vertical_rotation"] *= tf.reduce_prod(signs, 1, keepdims=True)
        return super()._preprocess_fn(features, labels, mode)
