"""Episodes to samples, in TensorFlow ops: history windows, action chunks and their masks."""

from collections.abc import Mapping

import tensorflow as tf

from tensor2robot.data.storage import Specs, split_groups
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK, EpisodeWindow


def episode_to_samples(
    episode: Mapping[str, tf.Tensor],
    specs: Specs,
    window: EpisodeWindow | None,
    steps: tf.Tensor | None = None,
) -> dict[str, tf.Tensor]:
    """Returns the samples of some steps, or of all, under the joined specs' keys.

    `episode` holds [T, ...] tensors by record key. Images may still be encoded.
    """
    window, (features, labels) = window or EpisodeWindow(), split_groups(specs)
    length = tf.shape(next(iter(episode.values())))[0]
    steps, samples = tf.range(length) if steps is None else steps, {}
    for group, side, offsets, mask_key in (
        ("features", features, window.history_offsets, HISTORY_MASK),
        ("labels", labels, window.chunk_offsets, CHUNK_MASK),
    ):
        wanted = steps if offsets is None else steps[:, None] + tf.constant(offsets, tf.int32)
        clipped = tf.clip_by_value(wanted, 0, length - 1)
        for key, spec in side.items():
            if offsets is not None and key == mask_key:
                values = tf.cast(tf.equal(wanted, clipped), spec.dtype)
            else:
                values = tf.gather(episode[str(spec.name)], clipped)
            samples[f"{group}/{key}"] = values
    return samples
