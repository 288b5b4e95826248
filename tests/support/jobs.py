"""Small training jobs that these tests share."""

import keras
import numpy as np
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import randomness
from tensor2robot.checkpoints import find_checkpoint
from tensor2robot.checkpoints.files import read_checkpoint
from tensor2robot.data import AbstractInputGenerator
from tensor2robot.models.optimizers import create_gradient_descent_optimizer
from tensor2robot.preprocessors import NoOpPreprocessor
from tensor2robot.training import Hook, train_eval_model
from tests.support.toys import Reach

STATES = np.random.default_rng(0).normal(size=(22, 3)).astype(np.float32)
ACTIONS = STATES @ np.array([[1, 0], [-2, 1], [0, 3]], np.float32)


class Rows(AbstractInputGenerator):
    """The rows of two arrays, in order. Training goes round them for ever."""

    def __init__(self, states=STATES, actions=ACTIONS, batch_size=4):
        super().__init__(batch_size)
        self.rows = states, actions

    def create_dataset(self, mode, params=None):
        states, actions = self.rows
        rows = tf.data.Dataset.from_tensor_slices(
            (t2r.TensorSpecStruct(state=states), t2r.TensorSpecStruct(action=actions))
        )
        if mode != "train":
            return rows.batch(self.batch_size)
        start = (params or {}).get("start_step", 0) * self.batch_size % len(states)
        return rows.repeat().skip(start).batch(self.batch_size, drop_remainder=True)


class Jitter(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        if mode == "train":
            noise = tf.random.stateless_normal(tf.shape(features.state), randomness.next_seed())
            features.state += 0.1 * noise
        return features, labels


class Events(Hook):
    """Records what happened, and calls `at[step](run)` after those steps."""

    def __init__(self, every_steps=None, at=None):
        self.every_steps, self.at = every_steps, at or {}
        self.steps, self.checkpoints, self.evaluations = [], [], {}
        self.first_step = self.last_step = None

    def begin(self, run):
        self.first_step = run.step

    def after_steps(self, run, step, loss):
        self.steps.append(step)
        self.at.get(step, lambda run: None)(run)

    def after_checkpoint(self, run, checkpoint):
        self.checkpoints.append(checkpoint.step)

    def after_evaluation(self, run, checkpoint, metrics):
        self.evaluations[checkpoint.step] = metrics

    def end(self, run):
        self.last_step = run.step


def _zero_matrix():
    return keras.Sequential([keras.layers.Dense(2, use_bias=False, kernel_initializer="zeros")])


def linear(rate=0.1, clip=None, cls=Reach, **kwargs):
    """action = state @ w, from w = 0, by gradient descent."""
    optimizer = create_gradient_descent_optimizer(rate, global_clipnorm=clip)
    return cls(_zero_matrix, **{"create_optimizer_fn": optimizer, **kwargs})


def noisy():
    """Dropout, augmentation, Adam and averages, so that a restart has much to get wrong."""

    def network():
        return keras.Sequential([keras.layers.Dropout(0.3), keras.layers.Dense(2)])

    return Reach(network, preprocessor_cls=Jitter, use_avg_model_params=True)


def by_hand(steps, rate=lambda step: 0.1, clip=np.inf):
    """The weights of `linear` on `Rows` before the first step and after each."""
    weights = [np.zeros((3, 2))]
    for step in range(steps):
        rows = np.arange(4 * step, 4 * step + 4) % len(STATES)
        gradient = 2 * STATES[rows].T @ (STATES[rows] @ weights[-1] - ACTIONS[rows]) / 8
        gradient *= min(1, clip / np.linalg.norm(gradient))
        weights.append(weights[-1] - rate(step) * gradient)
    return weights


def loss_of(weights, states=STATES, actions=ACTIONS):
    return np.mean((states @ weights - actions) ** 2)


def train(model, model_dir, steps, data=None, hooks=(), **options):
    """`train_eval_model`, without what only costs a test time."""
    quick = {"jit_compile": False, "model_summaries": False, "progress_bar": False, "seed": 0}
    options = {**quick, "train_hook_builders": list(hooks), **options}
    evaluation = options.pop("evaluation", None)
    return train_eval_model(model, data or Rows(), evaluation, steps, model_dir, **options)


def saved(path):
    return read_checkpoint(find_checkpoint(path))


def kernel(path):
    return saved(path).variables["dense/kernel"]


def assert_same_state(first_dir, second_dir):
    first, second = saved(first_dir), saved(second_dir)
    assert first.step == second.step
    for part in ("variables", "averages", "optimizer"):
        np.testing.assert_equal(getattr(first, part), getattr(second, part))
