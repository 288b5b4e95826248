import functools
import inspect

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import layers, testing
from tensor2robot.errors import ConfigError

pytestmark = pytest.mark.both_engines
RANDOM = np.random.default_rng(0)
FEATURES, LABELS = (RANDOM.normal(size=(3, 5, n)).astype(np.float32) for n in (4, 2))
DECODERS = {
    "mse": functools.partial(layers.MSEDecoder),
    "discrete": functools.partial(layers.DiscreteDecoder, num_bins=4),
    "mdn": functools.partial(layers.MDNDecoder, num_mixture_components=3),
    "maf": functools.partial(layers.MAFDecoder, num_flows=2, hidden_layers=[6]),
    "flow": functools.partial(layers.FlowMatchingDecoder, width=8, num_blocks=1, num_steps=2),
}


@pytest.mark.parametrize(
    "engine", ["default", pytest.param("estimator", marks=pytest.mark.estimator)]
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "flow")) for name in DECODERS]
)
def test_a_decoder_conforms(name, engine):
    testing.check_decoder(DECODERS[name], engine, litert=engine == "default")


def test_no_decoder_is_left_out():
    def descendants(kind):
        return {*kind.__subclasses__()}.union(*map(descendants, kind.__subclasses__()))

    ours = {
        k
        for k in descendants(layers.ActionDecoder)
        if k.__module__.startswith("tensor2robot.layers.")
    }
    public = {k.__name__ for k in vars(layers).values() if inspect.isclass(k) and k in ours}
    assert {k.__name__ for k in ours} == public == {c.func.__name__ for c in DECODERS.values()}


@pytest.mark.parametrize(
    ("method", "broken", "message"),
    [
        ("action", lambda _, p: p + tf.random.normal(tf.shape(p)), "nothing at random"),
        ("action", lambda _, p: p[..., :1], "must have the shape"),
        ("action", lambda _, p: p - tf.reduce_mean(p, 0), "others in its batch"),
        ("loss", lambda _, p, y: tf.reduce_sum((p - y) ** 2), "a mean over the batch"),
        ("loss", lambda _, p, y: tf.reduce_mean(tf.round(p) - y), "gradient other than zero"),
        ("noise_size", 3, "depend on its noise"),
    ],
)
def test_the_check_names_what_a_decoder_does_wrong(method, broken, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_decoder(type("Broken", (layers.MSEDecoder,), {method: broken}))


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_remembers_no_call_and_all_of_it_trains(name):
    decoder = DECODERS[name](2)
    params = decoder(FEATURES)
    loss, action = decoder.loss(params, LABELS), decoder.action(params)
    with tf.GradientTape() as tape:
        other = decoder.loss(decoder(-FEATURES), LABELS)
    assert all(np.any(g) for g in tape.gradient(other, decoder.trainable_variables))
    assert decoder.loss(params, LABELS) == loss != other and action.shape == LABELS.shape
    np.testing.assert_array_equal(decoder.action(params), action)


def test_bins_act_with_their_centres_and_score_the_nearest():
    decoder = layers.DiscreteDecoder(2, 4, output_min=[0, -4], output_max=[1, 4])
    chances = np.float32([[0.1, 0.2, 0.6, 0.1, 0.4, 0.3, 0.2, 0.1]])
    np.testing.assert_allclose(decoder.action(tf.math.log(chances)), [[0.625, -3]])
    loss = decoder.loss(tf.math.log(chances), tf.constant([[0.3, 99]]))
    np.testing.assert_allclose(loss, -np.log([0.2, 0.1]).mean(), rtol=1e-6)
    with pytest.raises(ConfigError, match="minimums below"):
        layers.DiscreteDecoder(2, output_min=1)


@pytest.mark.parametrize("condition_sigmas", [False, True])
def test_the_mixture_matches_its_formula(condition_sigmas):
    decoder = layers.MDNDecoder(2, 3, condition_sigmas)
    params = decoder(FEATURES[0])
    logits, means, raw = np.split(params.numpy(), [3, 9], -1)
    means, sigmas = means.reshape(5, 3, 2), np.log1p(np.exp(raw.reshape(5, 3, 2))) + 1e-4
    assert np.allclose(sigmas, 1, atol=1e-3) != condition_sigmas
    normal = (
        np.exp(-(((LABELS[0, :, None] - means) / sigmas) ** 2) / 2) / sigmas / (2 * np.pi) ** 0.5
    )
    density = (np.exp(logits) * normal.prod(-1)).sum(-1) / np.exp(logits).sum(-1)
    np.testing.assert_allclose(decoder.loss(params, LABELS[0]), -np.log(density).mean(), rtol=1e-4)
    np.testing.assert_allclose(decoder.action(params), means[range(5), logits.argmax(-1)])


def test_the_flow_is_a_density_and_not_a_gaussian():
    decoder = layers.MAFDecoder(2, num_flows=2, hidden_layers=[8])
    decoder(FEATURES[0])
    random = np.random.default_rng(1)
    decoder.set_weights([random.normal(0, 0.25, w.shape) for w in decoder.get_weights()])
    axis = np.linspace(-15, 15, 301, dtype=np.float32)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    density = decoder.distribution(tf.zeros_like(grid)).prob(grid).numpy()
    np.testing.assert_allclose(density.sum() * 0.1**2, 1, atol=0.01)
    assert np.abs(density - np.exp(-(grid**2).sum(-1) / 2) / (2 * np.pi)).max() > 0.01
