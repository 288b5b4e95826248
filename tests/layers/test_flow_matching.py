import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import layers
from tensor2robot.errors import ConfigError
from tensor2robot.randomness import seed_scope

RANDOM = np.random.default_rng(0)


def test_on_two_way_demonstrations_each_chunk_goes_one_way():
    keras.utils.set_random_seed(0)
    decoder = layers.FlowMatchingDecoder(4, width=32, num_blocks=2, num_draws=2)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, 600))
    features, chunks = tf.zeros([128, 1]), tf.constant([[1.0] * 4, [-1.0] * 4] * 64)
    decoder(features)

    @tf.function
    def train(step):
        with tf.GradientTape() as tape, seed_scope(0, step):
            loss = decoder.loss(decoder(features, training=True), chunks)
        variables = decoder.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    for step in tf.range(600):
        train(step)
    params = decoder(tf.zeros([400, 1]))
    drawn = decoder.sample(params, tf.constant(RANDOM.normal(size=(400, 4)), tf.float32)).numpy()
    goes = [(np.abs(drawn - way) < 0.4).all(-1).mean() for way in (-1, 1)]
    assert min(goes) > 0.3 and sum(goes) > 0.85
    assert abs(np.mean(decoder.action(params)[0])) > 0.7


@pytest.mark.both_engines
def test_outside_training_a_samples_loss_is_the_same_in_any_batch_and_needs_no_random_op():
    decoder = layers.FlowMatchingDecoder(2, width=8, num_blocks=1)
    features, labels = (tf.constant(RANDOM.normal(size=(6, n)), tf.float32) for n in (3, 2))

    def losses(features, labels, training=False):
        return decoder.entry_losses(decoder(features, training=training), labels)

    np.testing.assert_allclose(losses(features, labels)[4:], losses(features[4:], labels[4:]), 1e-5)
    graph = tf.function(losses).get_concrete_function(features, labels).graph
    assert not [op.type for op in graph.get_operations() if "Random" in op.type]
    assert np.any(losses(features, labels, True) != losses(features, labels, True))


def test_sizes_are_checked():
    with pytest.raises(ConfigError, match="num_steps: expected a whole number"):
        layers.FlowMatchingDecoder(2, num_steps=0)
    with pytest.raises(ConfigError, match="temperature: expected 0 to 1"):
        layers.FlowMatchingDecoder(2, temperature=-0.5)


def test_the_temperature_scales_the_noise():
    plain, cool = (layers.FlowMatchingDecoder(2, 8, 1, temperature=t) for t in (1, 0.25))
    params, _ = (decoder(tf.ones([3, 1])) for decoder in (plain, cool))
    cool.set_weights(plain.get_weights())
    noise = tf.constant(RANDOM.normal(size=(3, 2)), tf.float32)
    np.testing.assert_allclose(cool.sample(params, noise), plain.sample(params, noise / 4), 1e-5)
