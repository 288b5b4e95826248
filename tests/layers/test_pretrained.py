import json
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.layers import PretrainedEncoder
from tests.layers.published import tiny_dinov2, tiny_resnet

pytestmark = pytest.mark.both_engines
IMAGES = tf.constant(np.random.default_rng(0).uniform(size=(6, 20, 24, 3)), tf.float32)


@pytest.fixture
def resnet(tmp_path):
    return tiny_resnet(tmp_path / "résnet [1]")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(5))
def test_features_match_the_publishers_own_implementation(number, test_data):
    pytest.importorskip("huggingface_hub")
    script = runpy.run_path(str(test_data / "pretrained_reference.py"))
    expected = json.loads((test_data / "pretrained_reference.json").read_bytes())[number]
    case = script["CASES"][number]
    try:
        found = PretrainedEncoder(**case)(tf.constant(script["picture"](case)[None])).numpy()
    except ConfigError as error:
        if "Cannot fetch" not in str(error):
            raise
        pytest.skip(str(error))
    assert list(found.shape) == expected["shape"]
    np.testing.assert_allclose(script["kept"](found), expected["kept"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("write", "options", "shape"),
    [
        (tiny_resnet, {}, [4]),
        (tiny_resnet, {"last_stage": 2, "readout": "maps", "input_size": (16, 48)}, [2, 6, 4]),
        (tiny_resnet, {"last_stage": 1, "readout": "points", "num_points": 5}, [10]),
        (tiny_dinov2, {"trainable_stages": 1}, [8]),
        (tiny_dinov2, {"last_stage": 1, "readout": "maps", "input_size": (8, 12)}, [2, 3, 8]),
    ],
)
def test_cached_features_equal_computed_ones_in_every_readout(tmp_path, write, options, shape):
    encoder = PretrainedEncoder(write(tmp_path), **options)
    expected = encoder(IMAGES)
    assert expected.shape == [6, *shape]
    encoder(IMAGES[2:4], training=True)
    np.testing.assert_allclose(encoder(IMAGES, training=True), expected, 1e-4, 1e-4)


def test_grey_and_integer_pictures_are_taken_as_they_are_meant(resnet):
    encoder, grey = PretrainedEncoder(resnet), tf.cast(255 * IMAGES[..., :1], tf.uint8)
    expected = encoder(tf.tile(tf.cast(grey, tf.float32) / 255, [1, 1, 1, 3]))
    np.testing.assert_allclose(encoder(grey), expected, 1e-5, 1e-5)
    with pytest.raises(SpecError, match="1 or 3"):
        encoder(IMAGES[..., :2])


@pytest.mark.parametrize("trace", [lambda f: f, tf.function])
def test_a_picture_is_computed_once_until_it_or_a_weight_changes(resnet, trace):
    encoder = PretrainedEncoder(resnet, last_stage=2)
    encoder(IMAGES)
    cached = trace(lambda images: encoder(images, training=True))

    def count_computed(images):
        before = encoder._cache.num_computed
        np.testing.assert_allclose(cached(images), encoder(images), 1e-4, 1e-4)
        return encoder._cache.num_computed - before

    assert count_computed(tf.gather(IMAGES, [3, 0, 3, 1, 0, 3])) == 3
    assert count_computed(IMAGES) == 3
    assert count_computed(IMAGES[::-1]) == 0
    assert count_computed(tf.tensor_scatter_nd_add(IMAGES, [[4, 9, 9, 0]], [0.01])) == 1
    assert count_computed(tf.reshape(IMAGES, [6, 24, 20, 3])) == 6
    encoder.weights[-1].assign(encoder.weights[-1] + 1)
    assert count_computed(IMAGES) == 6


def test_a_full_cache_stops_growing(resnet):
    encoder = PretrainedEncoder(resnet, 1, readout="maps", input_size=512, cache_megabytes=1)
    for _ in range(2):  # Each picture's maps take a quarter of it.
        encoder(IMAGES, training=True)
    assert encoder._cache.num_computed == 6 + 2


def test_only_the_last_stages_train_and_cameras_share_them(resnet):
    camera = {"shape": [20, 24, 3], "data_format": "png"}
    encoder = PretrainedEncoder(resnet, last_stage=3, trainable_stages=1)
    model = t2r.GeneralRegressionModel(
        {"a": camera, "b": camera}, {"y": {"shape": [1]}}, [], image_encoder=encoder
    )
    found = model.compute_gradients({"a": IMAGES, "b": IMAGES[::-1]}, {"y": tf.ones([6, 1])})
    parts = {path.rsplit("/", 1)[0] for path in model.named_trainable_variables}
    assert parts == {"towers/a/stages/2/arrays", "head/dense"}
    assert all(np.any(gradient) for gradient in found.gradients)


def keras_network():
    names = keras.layers
    convs = [names.Conv2D(2, 3, name="early"), names.BatchNormalization(), names.Conv2D(3, 3)]
    return keras.Sequential([keras.Input((20, 24, 3)), *convs, names.GlobalAveragePooling2D()])


def test_a_keras_model_keeps_its_weights_and_can_be_cut_or_partly_trained():
    network = keras_network()
    whole = PretrainedEncoder(network, trainable_stages=1, mean=0.5, std=2)
    np.testing.assert_allclose(whole(IMAGES, training=True), network((IMAGES - 0.5) / 2), atol=1e-5)
    assert [tuple(v.shape) for v in whole.trainable_weights] == [(3, 3, 2, 3), (3,)]
    cut = PretrainedEncoder(network, "early", readout="maps")
    np.testing.assert_allclose(cut(IMAGES, training=True), network.layers[0](IMAGES), atol=1e-5)
    assert not cut.trainable_weights and len(network.trainable_weights) == 6
    with pytest.raises(ConfigError, match="needs maps"):
        PretrainedEncoder(network, readout="points")(IMAGES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last_stage": 5}, r"last_stage: expected one of \[1, 2, 3, 4\]"),
        ({"last_stage": 2, "trainable_stages": 3}, r"expected one of \[0, 1, 2\]"),
        ({"readout": "map"}, "Did you mean 'maps'"),
        ({"input_size": (3, 32, 32)}, "height, width"),
        ({"std": 0}, "no std of 0"),
        ({"model": "./nowhere"}, "config.json"),
        ({"model": 18}, "a name, a folder or a Keras model"),
    ],
)
def test_settings_that_cannot_work_are_refused(resnet, options, message):
    with pytest.raises(ConfigError, match=message):
        PretrainedEncoder(**{"model": resnet, **options})


def test_files_that_are_damaged_or_of_another_network_are_refused(resnet, tmp_path):
    weights, config = Path(resnet, "model.safetensors"), Path(resnet, "config.json")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="is damaged"):
        PretrainedEncoder(resnet)(IMAGES)
    config.write_text(config.read_text().replace("resnet18", "resnet18d"))
    with pytest.raises(ConfigError, match="found 'resnet18d'"):
        PretrainedEncoder(resnet)
    with pytest.raises(ConfigError, match="multiples of 4"):
        PretrainedEncoder(tiny_dinov2(tmp_path), input_size=10)
