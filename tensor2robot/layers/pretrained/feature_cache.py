"""Remembers what a frozen network made of each picture."""

import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tensor2robot._internal import compat


class FeatureCache:
    """Features in memory, under a hash of the pixels and of the weights.

    Both are hashed at every call, so an augmented picture, an edited record or a restored
    checkpoint is a miss, and nothing has to tell the cache of it. Once full it keeps what it has,
    which serves passes over a data set better than evicting would.

    Attributes:
      num_computed: How many pictures have gone through the network.
    """

    def __init__(self, max_bytes: float) -> None:
        self.num_computed = 0
        self._max_bytes, self._bytes = max_bytes, 0
        self._version = b""
        self._features: dict[tuple[str, bytes], np.ndarray] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        network: Callable[[tf.Tensor], tf.Tensor],
        weights: Sequence[tf.Tensor],
        images: tf.Tensor,
    ) -> tf.Tensor:
        """Returns `network(images)`, with no gradient. `weights` are all that `network` reads."""
        images = tf.stop_gradient(images)
        hashes = [tf.fingerprint(tf.reshape(tf.stop_gradient(w), [1, -1])) for w in weights]
        version = tf.concat([tf.zeros([1, 8], tf.uint8), *hashes], 0)
        kind, keys = f"{images.dtype.name}{images.shape[1:]}", tf.fingerprint(images)
        known, missing, order = tf.numpy_function(
            functools.partial(self._look_up, kind),
            [version, keys],
            [tf.float32, tf.int64, tf.int64],
        )
        missing, order = tf.reshape(missing, [-1]), tf.reshape(order, [-1])
        shape = tf.TensorShape(None)

        def with_missing() -> tf.Tensor:
            nonlocal shape
            new = tf.cast(network(tf.gather(images, missing)), tf.float32)
            shape = images.shape[:1].concatenate(new.shape[1:])
            store = functools.partial(self._store, kind)
            return tf.numpy_function(
                store, [version, tf.gather(keys, missing), new, known], tf.float32
            )

        rows = tf.stop_gradient(tf.cond(tf.size(missing) > 0, with_missing, lambda: known))
        return tf.cast(tf.ensure_shape(tf.gather(rows, order), shape), images.dtype)

    def _look_up(
        self, kind: str, version: np.ndarray, hashes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The features that are known, the pictures to compute, and each one's row among both."""
        keys = [(kind, row.tobytes()) for row in hashes]
        places = {key: place for place, key in enumerate(keys)}  # A history repeats its frames.
        with self._lock:
            if version.tobytes() != self._version:
                self._version, self._features, self._bytes = version.tobytes(), {}, 0
            known = {key: self._features[key] for key in places if key in self._features}
        missing = [key for key in places if key not in known]
        rows = {key: row for row, key in enumerate([*known, *missing])}
        return (
            np.array(list(known.values()), np.float32),
            np.array([places[key] for key in missing], np.int64),
            np.array([rows[key] for key in keys], np.int64),
        )

    def _store(
        self, kind: str, version: np.ndarray, hashes: np.ndarray, new: np.ndarray, known: np.ndarray
    ) -> np.ndarray:
        """Keeps the new features, and returns them after the known ones."""
        with self._lock:
            self.num_computed += len(new)
            for row, features in zip(hashes, new, strict=True):
                key, fits = (kind, row.tobytes()), self._bytes + features.nbytes <= self._max_bytes
                if fits and version.tobytes() == self._version and key not in self._features:
                    self._features[key] = features.copy()
                    self._bytes += features.nbytes
        return np.concatenate([known.reshape(-1, *new.shape[1:]), new])


def can_cache(images: tf.Tensor) -> bool:
    """Whether there are any, and the step can call Python. With an accelerator, XLA compiles it."""
    is_on_cpu = all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    return images.shape[0] != 0 and is_on_cpu and not compat.is_inside_xla()
