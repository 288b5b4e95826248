"""Takes an action decoder through everything that models, learners and exports will ask of it."""

import os
import tempfile
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.export import export_model
from tensor2robot.layers import ActionDecoder
from tensor2robot.models import GeneralRegressionModel
from tensor2robot.randomness import seed_scope
from tensor2robot.testing.conformance import check_model

_SIZE, _WIDTH = 3, 4


def check_decoder(
    create_decoder: Callable[..., ActionDecoder], engine: str = "default", litert: bool = True
) -> None:
    """Checks that a decoder keeps the contract of `ActionDecoder`, and reaches a robot.

    It checks shapes, that no call is remembered, that samples do not affect each other, and that
    every variable learns. Then a `GeneralRegressionModel` with it goes through `check_model`.

    Args:
      create_decoder: Called with `output_size=`. A class with no other required argument will do.
      engine: "default" or "estimator".
      litert: Whether that model must also convert to LiteRT.
    """
    if isinstance(create_decoder, ActionDecoder):
        raise ConfigError(
            "check_decoder makes several decoders: expected a class or a function, found an "
            f"instance. Pass {type(create_decoder).__name__}, or a functools.partial of it."
        )
    for leading in ((5,), (2, 5)):
        _check_contract(create_decoder(output_size=_SIZE), leading)

    def create_model() -> GeneralRegressionModel:
        features, labels = {"state": {"shape": [_WIDTH]}}, {"action": {"shape": [_SIZE]}}
        return GeneralRegressionModel(features, labels, [_WIDTH], action_decoder=create_decoder)

    with tempfile.TemporaryDirectory() as folder:
        check_model(create_model, engine)
        if litert:
            export_model(create_model(), None, os.path.join(folder, "policy.tflite"))


def _check_contract(decoder: ActionDecoder, leading: tuple[int, ...]) -> None:
    name, random = type(decoder).__name__, np.random.default_rng(0)
    features, labels, noise = (
        tf.constant(random.uniform(-1, 1, (*leading, size)), tf.float32)
        for size in (_WIDTH, _SIZE, decoder.noise_size)
    )

    def expect(is_true: object, rule: str) -> None:
        if not is_true:
            raise AssertionError(f"{name}, on a batch of shape {list(leading)}: {rule}")

    def results(params: tf.Tensor, rows: slice = slice(None)) -> dict[str, np.ndarray]:
        found = {"action": decoder.action(params), "sample": decoder.sample(params, noise[rows])}
        if decoder.has_entry_losses:
            found["entry_losses"] = decoder.entry_losses(params, labels[rows])
        found["loss"] = decoder.loss(params, labels[rows])
        return {method: np.asarray(value) for method, value in found.items()}

    params = decoder(features, training=False)
    first = results(params)
    alone = results(decoder(features[1:2], training=False), slice(1, 2))
    repeats = [results(params), results(decoder(features, training=False))]
    for method, value in first.items():
        shape = () if method == "loss" else tuple(labels.shape)
        expect(value.shape == shape, f"{method} must have the shape {shape}, found {value.shape}")
        expect(np.isfinite(value).all(), f"{method} must be finite")
        is_repeatable = all(np.array_equal(value, again[method]) for again in repeats)
        expect(is_repeatable, f"{method} must draw nothing at random, and remember no call")
        is_separate = method == "loss" or np.allclose(value[1:2], alone[method], 1e-4, 1e-4)
        expect(is_separate, f"a sample's {method} must not depend on the others in its batch")
    twice = decoder.loss(tf.concat([params, params], 0), tf.concat([labels, labels], 0))
    expect(np.isclose(twice, first["loss"], 1e-4, 1e-5), "loss must be a mean over the batch")
    if decoder.noise_size:
        is_moved = not np.allclose(first["sample"], decoder.sample(params, -noise))
        expect(is_moved, "sample must depend on its noise, or noise_size be 0")

    losses = []
    for _ in range(2):
        with tf.GradientTape() as tape, seed_scope(0):
            tape.watch(features)
            losses.append(decoder.loss(decoder(features, training=True), labels))
    expect(losses[0] == losses[1], "training must take its seeds from randomness.next_seed")
    variables = decoder.trainable_variables
    sources = ["the features", *(f"the variable {v.name} {tuple(v.shape)}" for v in variables)]
    gradients = tape.gradient(losses[1], [features, *variables])
    for source, gradient in zip(sources, gradients, strict=True):
        is_sound = gradient is not None and np.any(gradient) and np.isfinite(gradient).all()
        expect(is_sound, f"loss must have a finite gradient other than zero for {source}")
