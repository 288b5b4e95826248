"""One part of an action, and its way to and from a plain vector that any learner can average."""

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tensor2robot.errors import DataError
from tensor2robot.preprocessors import rotations
from tensor2robot.specs.description import QUATERNIONS, Part
from tensor2robot.specs.motion import check_rotations

KINDS = ("vector", "angle", "binary", *QUATERNIONS)


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """A run of entries on a label's last axis. `models.ActionParts` describes the settings."""

    size: int
    kind: str = "vector"
    relative_to: str | None = None
    relative_start: int | None = None
    normalization: str | None = "standard"
    loss: str | None = None
    weight: float = 1.0

    @property
    def encoded_size(self) -> int:
        return 6 if self.kind in QUATERNIONS else self.size * (2 if self.kind == "angle" else 1)

    def encode(self, x: tf.Tensor, origin: tf.Tensor, limits: np.ndarray) -> tf.Tensor:
        """`origin` is the present pose, or zeros. `limits` are the data's least and greatest."""
        if self.kind in QUATERNIONS:
            turn = self._as_xyzw(x)
            if self.relative_to:
                turn = rotations.multiply(rotations.inverse(self._as_xyzw(origin)), turn)
            return rotations.to_axes(turn)
        if self.kind == "binary":
            return 2 * tf.cast(x > limits.mean(0), x.dtype) - 1
        x -= origin
        return tf.concat([tf.cos(x), tf.sin(x)], -1) if self.kind == "angle" else x

    def decode(self, x: tf.Tensor, origin: tf.Tensor, limits: np.ndarray) -> tf.Tensor:
        """The inverse of `encode`, which gives a valid action for any `x`."""
        middle = tf.constant(limits.mean(0), x.dtype)
        if self.kind in QUATERNIONS:
            turn = rotations.from_axes(x)
            if self.relative_to:
                turn = rotations.multiply(self._as_xyzw(origin), turn)
            if self.kind == "quaternion_wxyz":
                turn = tf.concat([turn[..., 3:], turn[..., :3]], -1)
            return rotations.nearest_sign(turn, origin if self.relative_to else middle)
        if self.kind == "binary":
            is_high = tf.cast(x > 0, x.dtype)
            return is_high * limits[1] + (1 - is_high) * limits[0]
        if self.kind == "vector":
            return x + origin
        cosines, sines = tf.split(x, 2, -1)
        if self.relative_to:
            return tf.atan2(sines, cosines) + origin
        angles = tf.atan2(sines, cosines) - middle
        return angles - 2 * math.pi * tf.floor(angles / (2 * math.pi) + 0.5) + middle

    def check_data(self, key: str, rows: np.ndarray) -> None:
        """Refuses training values, [N, size], that cannot be of this kind."""
        check_rotations(key, rows, [Part(self.size, self.kind)], DataError)
        if self.kind == "angle" and (largest := np.abs(rows).max(initial=0)) > 4 * math.pi:
            raise DataError(
                f"{key!r}: expected angles in radians, found {largest:.4g}. Convert degrees, or "
                "give a joint of many turns the kind 'vector' in action_parts."
            )

    def _as_xyzw(self, x: tf.Tensor) -> tf.Tensor:
        x = rotations.unit(x)
        return tf.concat([x[..., 1:], x[..., :1]], -1) if self.kind == "quaternion_wxyz" else x
