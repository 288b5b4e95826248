"""Episodes to samples, in TensorFlow ops: history windows, action chunks and their masks."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tensor2robot.errors import SpecError
from tensor2robot.specs import EpisodeWindow, TensorSpecStruct
from tensor2robot.specs.structure import flat_specs
from tensor2robot.specs.tensor_spec import describe
from tensor2robot.specs.window import CHUNK_MASK, HISTORY_MASK


def _sides(feature_spec: Any, label_spec: Any, window: EpisodeWindow | None) -> list[Any]:
    window = window or EpisodeWindow()
    return [
        (flat_specs(feature_spec), window.history_offsets, HISTORY_MASK),
        (flat_specs(label_spec), window.chunk_offsets, CHUNK_MASK),
    ]


def step_specs(
    feature_spec: Any, label_spec: Any, window: EpisodeWindow | None = None
) -> TensorSpecStruct:
    """Returns the per-step specs behind a model's windowed ones, by record key, without masks."""
    steps = TensorSpecStruct()
    for specs, offsets, mask_key in _sides(feature_spec, label_spec, window):
        for key, spec in specs.items():
            if offsets is not None:
                if not spec.shape.rank or spec.shape[0] != len(offsets):
                    raise SpecError(
                        f"Spec {key!r}: with {window}, expected a first axis of {len(offsets)}, "
                        f"found {describe(spec)}"
                    )
                if key == mask_key:
                    continue
                spec = spec.replace(shape=spec.shape[1:], varlen_default_value=None)
            name = spec.name or key
            if steps.setdefault(name, spec.replace(name=name)) != spec:
                raise SpecError(
                    f"Two specs read the record key {name!r}, so their steps must agree; found "
                    f"{describe(steps[name])} and {describe(spec)}"
                )
    return steps


def episode_to_samples(
    episode: Mapping[str, tf.Tensor],
    feature_spec: Any,
    label_spec: Any,
    window: EpisodeWindow | None = None,
) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    """Returns (features, labels) with one sample for each step, as `EpisodeWindow` defines it.

    `episode` holds [T, ...] tensors under the keys of `step_specs`. Images may still be encoded.
    """
    names = [name for name in step_specs(feature_spec, label_spec, window) if name in episode]
    length = tf.shape(episode[names[0]])[0]
    results = []
    for specs, offsets, mask_key in _sides(feature_spec, label_spec, window):
        if offsets is not None:
            steps = tf.range(length)[:, None] + tf.constant(offsets, tf.int32)
            clipped = tf.clip_by_value(steps, 0, length - 1)
        samples = TensorSpecStruct()
        for key, spec in sorted(specs.items()):
            name = spec.name or key
            if offsets is not None and key == mask_key:
                samples[key] = tf.cast(tf.equal(steps, clipped), spec.dtype)
            elif name in episode or not spec.is_optional:
                samples[key] = (
                    episode[name] if offsets is None else tf.gather(episode[name], clipped)
                )
        results.append(samples)
    return results[0], results[1]
