import gin
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import layers
from tensor2robot.errors import ConfigError
from tensor2robot.randomness import seed_scope

pytestmark = pytest.mark.both_engines
RANDOM = np.random.default_rng(0)
CAMERA, STATE = (RANDOM.normal(size=(64, *shape)).astype(np.float32) for shape in ((4, 5), (3, 2)))


def tokens(camera=CAMERA, state=STATE):
    return {"wrist/camera": tf.constant(camera), "state": tf.constant(state)}


def test_a_hidden_token_has_no_effect_whatever_it_holds():
    trunk = layers.TransformerTrunk(8, 2, 2)
    present = {"wrist/camera": tf.zeros([64, 4]), "state": tf.constant([[0, 1, 1]] * 64)}
    expected = trunk(tokens(), present=present)
    spoiled = np.concatenate([np.full((64, 1, 2), np.nan, np.float32), STATE[:, 1:]], 1)
    np.testing.assert_array_equal(
        trunk(tokens(np.inf * CAMERA, spoiled), present=present), expected
    )
    positions = trunk.inputs["wrist/camera"].positions
    positions.assign(5 - positions)
    np.testing.assert_allclose(trunk(tokens(), present=present), expected, atol=1e-6)
    assert not np.allclose(trunk(tokens()), expected, atol=1e-3)


def test_the_order_of_steps_matters_and_that_of_inputs_does_not():
    trunk = layers.TransformerTrunk(8, 1, 2)
    expected = trunk(tokens())
    np.testing.assert_array_equal(trunk(dict(reversed(tokens().items()))), expected)
    assert not np.allclose(trunk(tokens(state=STATE[:, ::-1])), expected, atol=1e-3)


def test_input_dropout_hides_a_whole_input_in_some_training_samples():
    trunk = layers.TransformerTrunk(8, 1, 2, input_dropout={"wrist/camera": 0.5})
    shown, hidden = trunk(tokens()), trunk(tokens(), present={"wrist/camera": tf.zeros([64, 4])})
    with seed_scope(0):
        found = trunk(tokens(), training=True)
    is_shown, is_hidden = (np.isclose(found, x, atol=1e-6).all(-1) for x in (shown, hidden))
    assert (is_shown != is_hidden).all() and 16 < is_hidden.sum() < 48


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="a divisor of 10"):
        layers.TransformerTrunk(10)
    with pytest.raises(ConfigError, match="Did you mean 'state'"):
        layers.TransformerTrunk(8, input_dropout={"stat": 0.1})(tokens())


def test_an_argument_given_by_position_wins_over_a_gin_binding():
    gin.parse_config("TransformerTrunk.width = 0")  # Which would be refused.
    assert layers.TransformerTrunk(8)(tokens()).shape[-1] == 8
