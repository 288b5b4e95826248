"""Q-learning for the grasping critic: Bellman targets from lagged networks, and a search to act."""

from collections.abc import Sequence
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from tensor2robot import randomness
from tensor2robot.errors import check_choice
from tensor2robot.models import Gradients
from tensor2robot.research.qtopt.critic import GraspingCritic, joined
from tensor2robot.research.qtopt.search import cross_entropy_search
from tensor2robot.specs import ExtendedTensorSpec, TensorSpecStruct, copy_tensorspec

Outputs = dict[str, tf.Tensor]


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
      **kwargs: As in `GraspingCritic`.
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
        other = second(next_state["image"], joined(next_state, action[:, None]), training=False)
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
            return network.score(maps, joined(state, rounded(actions)))

        maps = network.encode(state["image"])
        action, logit = cross_entropy_search(score, len(self._is_binary), seed)
        return rounded(action), logit


class StepCounter(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)
