"""The default engine: compiled loops of steps, on one device or under `tf.distribute`."""

from tensor2robot.training.default.engine import run as run
