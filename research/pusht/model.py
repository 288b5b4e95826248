"""A policy from state that sees and acts in the block's own frame."""

from collections.abc import Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from tensor2robot.layers import FlowMatchingDecoder, configurable_layer
from tensor2robot.models import GeneralRegressionModel, Outputs
from tensor2robot.preprocessors import SpecTransformationPreprocessor
from tensor2robot.randomness import next_seed
from tensor2robot.specs import EpisodeWindow, ExtendedTensorSpec, TensorSpecStruct

NUM_GOALS = 8

_SOON = (3.0, 6.0, 12.0)  # Pixels of the block's further travel.
_RADIUS = 50.0  # Turns an angle into pixels.
_AT_REST = 0.1


def find_later_poses(poses: np.ndarray) -> np.ndarray:
    """For each of the block's [steps, 3] poses, `NUM_GOALS` that come after it.

    The demonstrations stop at about 85% coverage, so none shows the small last pushes that success
    needs. Every push, though, shows how to reach the pose at which it ended. So the goals in
    hindsight are a few pixels on, at the ends of the next two pushes, and several times the last.
    """
    steps, last = np.arange(len(poses)), len(poses) - 1
    smooth = np.c_[poses[:, :2], _RADIUS * np.unwrap(poses[:, 2])]
    moves = np.linalg.norm(np.diff(smooth, axis=0, prepend=smooth[:1]), axis=1)
    travel, is_moving = np.cumsum(moves), moves > _AT_REST
    ends = np.r_[np.flatnonzero(is_moving[:-1] & ~is_moving[1:]), last, last, last]
    push = np.searchsorted(ends[:-3], steps, "right")
    later = [*(np.searchsorted(travel, travel + d) for d in _SOON), ends[push], ends[push + 1]]
    later += [np.full_like(steps, last)] * (NUM_GOALS - len(later))
    return poses[np.minimum(np.stack(later, 1), last)]


_GOAL = np.array([256, 256, np.pi / 4], np.float32)
_CENTRE_OF_MASS = np.array([0, 45], np.float32)
_STEM = np.array([0, 50], np.float32)  # The T's stem is its y axis.
_REACH = 50.0  # About how far a chunk's targets are from the agent.
_SCENE_SIZE = 20


@gin.configurable
class BlockFramePreprocessor(SpecTransformationPreprocessor):
    """Takes two steps of `state` and a chunk of targets, as gym-pusht has them.

    The network gets the scene as the block sees it, and learns the way from the agent to each
    target in that frame too. So a push that was shown in one place serves in all.

    Args:
      mirror: Whether half of the training samples are mirrored in the T's own axis.
      hindsight: The share of the training samples whose goal is one of the record's `goals`, and
        not the task's.
    """

    def __init__(
        self, *args: Any, mirror: bool = True, hindsight: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._mirror, self._hindsight = mirror, hindsight

    def get_in_feature_specification(self, mode: str) -> TensorSpecStruct:
        shapes = {"state": (2, 5)} | ({"goals": (2, NUM_GOALS, 3)} if mode == "train" else {})
        specs = super().get_in_feature_specification(mode)
        del specs["scene"], specs["now"]
        return specs | {key: ExtendedTensorSpec(size, tf.float32) for key, size in shapes.items()}

    def _preprocess_fn(self, features: Any, labels: Any, mode: str) -> tuple[Any, Any]:
        before, now = tf.unstack(features.state, axis=1)
        goal, flip = tf.zeros_like(now[:, 2:]) + _GOAL, tf.ones_like(now[:, None, :2])
        if mode == "train":
            draws = tf.random.stateless_uniform([3, tf.shape(now)[0]], next_seed())
            chosen = tf.cast(draws[0] * NUM_GOALS, tf.int32)
            later = tf.gather(features.goals[:, -1], chosen, batch_dims=1)
            goal = tf.where(draws[1, :, None] < self._hindsight, later, goal)
            flip = tf.where(draws[2, :, None, None] < 0.5 * self._mirror, [-1.0, 1.0], flip)

        def seen(points: tf.Tensor) -> tf.Tensor:
            return flip * (_rotate(points - now[:, None, 2:4], -now[:, 4]) - _CENTRE_OF_MASS)

        def pose(other: tf.Tensor) -> tf.Tensor:
            """Another pose's centre, and how far its stem points from this one's."""
            marks = _rotate(
                tf.zeros_like(flip) + np.stack([_CENTRE_OF_MASS, _CENTRE_OF_MASS + _STEM]),
                other[:, 2],
            )
            centre, ahead = tf.split(seen(other[:, None, :2] + marks), 2, 1)
            return tf.concat([centre, ahead - centre - _STEM], 1)

        earlier, agent = tf.split(seen(features.state[..., :2]), 2, 1)
        way = pose(goal)
        parts = [agent / 70, (agent - earlier) / 15, way / [[100], [50]]]
        parts += [tf.tanh(pose(before[:, 2:]) / 4), tf.tanh(way / 25), tf.tanh(way / 6)]
        scene = tf.reshape(tf.concat(parts, 1), [-1, _SCENE_SIZE])
        if labels is not None:
            labels.action = (seen(labels.action) - agent) / _REACH
        features.scene, features.now = scene, now
        return features, labels

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        now, moves = outputs["now"], _REACH * outputs["action"]
        targets = now[:, None, :2] + _rotate(moves, now[:, 4])
        return {"inference_output": targets, "action": targets}


@gin.configurable
class PushTStateModel(GeneralRegressionModel):
    """`GeneralRegressionModel` behind `BlockFramePreprocessor`. It predicts `chunk` targets."""

    def __init__(self, chunk: int = 16, **kwargs: Any) -> None:
        super().__init__(
            {"scene": {"shape": [_SCENE_SIZE]}},
            {"action": {"shape": [chunk, 2]}, "chunk_mask": {"shape": [chunk]}},
            episode_window=EpisodeWindow(history=2, chunk=chunk),
            preprocessor_cls=BlockFramePreprocessor,
            **kwargs,
        )

    def get_feature_specification(self, mode: str) -> TensorSpecStruct:
        """The network reads `scene` alone. `now` passes by it, to turn its answer back."""
        return super().get_feature_specification(mode) | {"now": ExtendedTensorSpec(5, tf.float32)}

    def create_export_outputs_fn(
        self, features: Any, inference_outputs: Outputs, *args: Any, **kwargs: Any
    ) -> Outputs:
        return {"action": inference_outputs["action"], "now": features["now"]}


@configurable_layer
class NoiselessDecoder(FlowMatchingDecoder):
    """The flow's own network as a squared-error head: one step from no noise is the action."""

    def __init__(self, output_size: int, **kwargs: Any) -> None:
        super().__init__(output_size, num_steps=1, temperature=0.0, **kwargs)

    def call(self, features: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        draw = [[0, 0]] * (len(features.shape) - 1) + [[0, 1 + self.output_size]]
        return tf.pad(self.linear(features), draw)


def _rotate(points: tf.Tensor, angles: tf.Tensor) -> tf.Tensor:
    """[batch, points, 2], each row turned by its own angle."""
    (x, y), cos, sin = tf.unstack(points, 2, -1), tf.cos(angles)[:, None], tf.sin(angles)[:, None]
    return tf.stack([cos * x - sin * y, sin * x + cos * y], -1)
