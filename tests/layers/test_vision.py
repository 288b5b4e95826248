import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.layers import PoseHead, ResNet, VisionTower

pytestmark = pytest.mark.both_engines
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.random((2, 32, 32, 3), np.float32)


@pytest.mark.parametrize(("name", "activation"), [("relu", lambda x: x * (x > 0)), ("sin", np.sin)])
def test_film_takes_every_gamma_and_then_every_beta(name, activation):
    options = {"normalizer": None, "normalize_maps": False, "readout": "maps", "activation": name}
    tower = VisionTower(1, (1, 1), (2, 3), 4, **options)
    params = RANDOM.normal(size=(2, tower.film_size)).astype(np.float32)
    found, x = tower(IMAGES, film_params=params), 4 * IMAGES - 2
    gammas, betas = np.split(params[:, None, None], 2, -1)
    for conv, part in zip(tower.convs, (slice(0, 2), slice(2, 5)), strict=True):
        x = x @ conv.kernel.numpy()[0, 0] + conv.bias.numpy()
        x = activation((1 + gammas[..., part]) * x + betas[..., part])
    np.testing.assert_allclose(found, x @ tower.maps.kernel.numpy()[0, 0], atol=1e-4)


def test_the_default_tower_gives_32_points_and_zero_film_changes_nothing():
    tower, images = VisionTower(), np.tile(IMAGES, (1, 2, 2, 1))
    assert tower(images).shape == (2, 64) and tower.film_size == 320
    np.testing.assert_allclose(tower(images, film_params=tf.zeros([2, 320])), tower(images))
    with pytest.raises(SpecError, match="320"):
        tower(images, film_params=tf.zeros([2, 64]))


def test_on_a_plain_image_only_a_tilt_moves_the_points():
    plain = np.ones((1, 9, 9, 3), np.float32)
    np.testing.assert_allclose(VisionTower(strides=(1,))(plain), 0, atol=1e-5)
    assert np.abs(VisionTower(strides=(1,), tilt_gain=4.0)(plain)).max() > 0.1


def test_the_features_readout_is_what_each_map_attends_to():
    tower = VisionTower(1, (4,), 5, 2, None, False, readout="features")
    found = tower(IMAGES)
    features = np.maximum(tower.convs[0](4 * IMAGES - 2), 0).reshape(2, -1, 5)
    weights = np.exp(features @ tower.maps.kernel.numpy()[0, 0])
    expected = np.einsum("bpm,bpc->bmc", weights / weights.sum(1, keepdims=True), features)
    np.testing.assert_allclose(found, expected.reshape(2, 10), atol=1e-5)


def test_a_tower_refuses_a_list_of_the_wrong_length():
    with pytest.raises(ConfigError, match="one for each of the strides"):
        VisionTower(filter_size=(3, 3))


def test_the_pose_head_appends_its_learned_vector():
    head, x = PoseHead(2, 4, 1, None, bias_transform_size=3), IMAGES[:, 0, 0]
    found = head(x)
    hidden = np.c_[x, np.full((2, 3), 0.01)] @ head.hidden[0].kernel.numpy()
    np.testing.assert_allclose(found, np.maximum(hidden, 0) @ head.linear.kernel.numpy(), atol=1e-6)


@pytest.mark.parametrize("size", [18, 34, 50, 101, 152, 200])
def test_a_resnet_is_as_deep_as_its_name(size):
    blocks = [block for stage in ResNet(size).stages for block in stage]
    assert 2 + sum(len(block.convs) for block in blocks) == size  # With the stem and a classifier.


def test_a_resnets_film_starts_as_nothing_and_can_learn():
    resnet, embedding = ResNet(50, num_filters=2, block_sizes=(1, 1)), tf.ones([2, 3])
    with tf.GradientTape() as tape:
        ends = resnet(IMAGES, embedding=embedding)
    assert ends["block_layer2"].shape == (2, 4, 4, 16)
    np.testing.assert_allclose(ends["final_reduce_mean"], resnet(IMAGES)["final_reduce_mean"])
    film = resnet.stages[-1][0].film.trainable_variables
    assert np.any(tape.gradient(ends["final_reduce_mean"], film)[0])
