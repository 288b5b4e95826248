"""A tiny environment with tasks, and models whose right answers in it are known."""

from typing import ClassVar

import gin
import gymnasium as gym
import numpy as np


@gin.configurable
class Offset(gym.Env):
    """The right action is the observation plus the task's offset. It reuses its buffer."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, steps=3, max_offset=1.0, render_mode="rgb_array"):
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Box(-2, 2, (2,))
        self.steps, self.max_offset, self.render_mode = steps, max_offset, render_mode
        self.offset, self.state, self.time = np.zeros(2), np.zeros(2, np.float32), 0

    def reset_task(self, seed=None):
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-self.max_offset, self.max_offset, 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.state[:] = self.np_random.uniform(-1, 1, 2)
        return self.state, {}

    def get_demonstration(self):
        return (self.state + self.offset).astype(np.float32)

    def step(self, action):
        target = self.get_demonstration()
        distance = float(np.linalg.norm(action - target))
        self.time += 1
        self.state[:] = self.np_random.uniform(-1, 1, 2)
        info = {"success": distance < 0.05, "target": target}
        return self.state, -distance, self.time == self.steps, False, info

    def render(self):
        image = np.full((16, 16, 3), 200, np.uint8)
        x, y = ((self.state + 1) * 7).astype(int)
        image[y : y + 2, x : x + 2] = 255, 0, 0
        return image


@gin.configurable
def linear_model(gain=1.0, **kwargs):
    """Predicts `action` as `gain` times `state` (record key `joints`), plus a bias of zero."""
    import keras

    from tests.support.toys import Reach

    def network():
        kernel = keras.initializers.Identity(gain)
        return keras.Sequential([keras.layers.Dense(2, kernel_initializer=kernel)])

    return Reach(network, shape=(2,), **kwargs)


@gin.configurable
def offset_learner(gain=1.0, **kwargs):
    """Its one inner step moves the bias to the demonstrations' mean error, which is the offset."""
    from tensor2robot.meta_learning import MAMLInnerLoopGradientDescent, MAMLModel

    inner_loop = MAMLInnerLoopGradientDescent(learning_rate=1.0, var_scope="dense/bias")
    return MAMLModel(linear_model(gain), inner_loop=inner_loop, **kwargs)


_exports = {}


def exported(tmp_path_factory, model_fn, gain=1.0, step=0):
    """One export of each model for the whole test run."""
    from tensor2robot import export_model

    if (key := (model_fn, gain, step)) not in _exports:
        folder = tmp_path_factory.mktemp("export")
        _exports[key] = export_model(model_fn(gain), None, folder, global_step=step)
    return _exports[key]
