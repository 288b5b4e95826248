"""The smallest model whose state grows with its demonstrations and solves a linear system."""

import numpy as np
import tensorflow as tf

from tensor2robot.models import AdaptiveT2RModel
from tests.support.toys import Reach

LIMIT, CHUNK, RIDGE = 12, 4, 0.1


class KernelToy(Reach, AdaptiveT2RModel):
    """Kernel regression on the network's outputs, from the first `LIMIT` samples."""

    @property
    def sample_preprocessor(self):
        return self.preprocessor

    def embed_in_chunks(self, states):
        def step(start, done):
            return start + CHUNK, tf.concat([done, self.network(states[start : start + CHUNK])], 0)

        return tf.while_loop(
            lambda start, _: start < tf.shape(states)[0],
            step,
            (CHUNK, self.network(states[:CHUNK])),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, 2])),
        )[1]

    def adapt_fn(self, features, labels=None):
        used = tf.minimum(tf.shape(features["state"])[0], LIMIT)
        padding = [[0, 1 - tf.minimum(used, 1)], [0, 0]]
        keys = self.embed_in_chunks(tf.pad(features["state"][:LIMIT], padding))
        rhs = tf.pad(labels["action"][:LIMIT], padding)
        rows = tf.range(tf.shape(keys)[0])
        matrix = kernel(keys, keys) + RIDGE * tf.cast(rows[:, None] == rows, tf.float32)
        weights = tf.linalg.solve(tf.cast(matrix, tf.float64), tf.cast(rhs, tf.float64))
        return {
            "keys": keys,
            "weights": tf.cast(weights, tf.float32),
            "system/weights/matrix": matrix,
            "system/weights/rhs": rhs,
            "report/samples_used": used,
        }

    def act_fn(self, state, features):
        near = kernel(self.network(features["state"]), state["keys"])
        return {"action": near @ state["weights"], "novelty": 1 - tf.reduce_max(near, 1)}

    def expected(self, states, actions, queries):
        keys, at = (np.float64(self.network(x)) for x in (states[:LIMIT], queries))
        gram, near = (np.exp(-np.square(x[:, None] - keys).sum(-1)) for x in (keys, at))
        return near @ np.linalg.solve(gram + RIDGE * np.eye(len(keys)), actions[:LIMIT])


def kernel(a, b):
    return tf.exp(-tf.reduce_sum(tf.square(a[:, None] - b), -1))
