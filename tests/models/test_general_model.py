"""`GeneralRegressionModel` with encoders, a trunk and decoders."""

import functools

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import layers, testing
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.layers.configurable import fresh_copy
from tensor2robot.specs import make_random_numpy
from tests.layers.published import tiny_resnet

FEATURES, LABELS = {"x": {"shape": [3]}}, {"y": {"shape": [2]}}
CHUNKS = {"y": {"shape": [4, 2]}, "chunk_mask": {"shape": [4]}}
CAMERA = {"shape": [8, 8, 3], "data_format": "png"}
FLOW = functools.partial(layers.FlowMatchingDecoder, width=8, num_blocks=1, num_steps=2)
ENGINES = ["default", pytest.param("estimator", marks=pytest.mark.estimator)]


def general(feature_spec=FEATURES, label_spec=LABELS, hidden_sizes=(4,), **options):
    return t2r.GeneralRegressionModel(feature_spec, label_spec, hidden_sizes, **options)


def batch(model, mode="train"):
    specs = model.get_feature_specification(mode), model.get_label_specification(mode)
    return make_random_numpy(specs, batch_size=5, seed=0)


def everything(encoder):
    history = {"arm": {"shape": [2, 3]}, "history_mask": {"shape": [2]}}
    camera = {"eye": CAMERA | {"shape": [2, 8, 8, 3]}, "eye_mask": {"shape": [2], "dtype": "bool"}}
    return general(
        history | camera,
        {"move": {"shape": [4, 3]}, "grip": {"shape": [4, 1]}, "chunk_mask": {"shape": [4]}},
        image_encoder=layers.PretrainedEncoder(encoder, 2, trainable_stages=1, readout="maps"),
        trunk=layers.TransformerTrunk(8, 1, 2, 0.1, {"eye": 0.2}),
        action_decoder=FLOW,
        action_parts={"move": [{"size": 2, "relative_to": "arm"}, {"kind": "angle"}]},
        episode_window=t2r.EpisodeWindow(2, 4),
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_all_parts_together_conform(tmp_path, engine):
    testing.check_model(functools.partial(everything, tiny_resnet(tmp_path)), engine)


@pytest.mark.both_engines
def test_a_decoder_leaves_masked_steps_out_and_exports_only_labels():
    model = general(label_spec=CHUNKS, action_decoder=layers.MSEDecoder)
    features, labels = batch(model)
    labels.chunk_mask[:] = [1, 1, 0, 0]
    outputs = model.predict_fn(features)
    expected = np.mean(np.square(outputs["y"] - labels.y)[:, :2])
    np.testing.assert_allclose(model.compute_gradients(features, labels).loss, expected, rtol=1e-5)
    assert set(outputs) == {"inference_output", "y"}


@pytest.mark.both_engines
def test_a_missing_camera_and_padded_steps_change_nothing():
    optional = {"is_optional": True}
    features = {
        "arm": {"shape": [2, 3]},
        "history_mask": {"shape": [2]},
        "eye": {"shape": [2, 8, 8, 3], "data_format": "png", **optional},
        "eye_mask": {"shape": [2], "dtype": "bool", **optional},
    }
    model = general(features, conv_filters=[2], trunk=layers.TransformerTrunk(8, 1, 2))
    given, labels = batch(model, "infer")
    given.history_mask[:], given.eye_mask[:] = [0, 1], False
    expected = model.predict_fn(given)["y"]
    given.arm[:, 0], given.eye[:] = 9, 1
    np.testing.assert_array_equal(model.predict_fn(given)["y"], expected)
    without = {key: given[key] for key in ("arm", "history_mask")}
    loss = model.compute_gradients(without, labels).loss
    np.testing.assert_allclose(loss, np.mean(np.square(expected - labels.y)), rtol=1e-4)
    given.eye_mask[:] = True
    assert not np.allclose(model.predict_fn(given)["y"], expected)


def test_gin_gives_each_model_its_own_copy_of_a_layer():
    gin.parse_config("""
        GeneralRegressionModel.image_encoder = @small/VisionTower()
        GeneralRegressionModel.trunk = @TransformerTrunk
        GeneralRegressionModel.action_decoder = @DiscreteDecoder
        small/VisionTower.strides = [2]
        TransformerTrunk.width = 8
    """)
    towers = general({"a": CAMERA, "b": CAMERA}).network["towers"]
    assert towers["a"] is not towers["b"] and len(towers["b"].convs) == 1
    assert fresh_copy(keras.layers.Dense(3)).units == 3


def test_a_lone_number_is_one_layer():
    model = general({"eye": CAMERA}, hidden_sizes=5, conv_filters=2)
    shapes = {p: tuple(v.shape) for p, v in model.named_variables.items() if "kernel" in p}
    assert shapes == {
        "towers/eye/conv2d/kernel": (3, 3, 3, 2),
        "head/dense/kernel": (32, 5),
        "head/dense_1/kernel": (5, 2),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_sizes": [64, 0]}, "hidden_sizes: expected a whole number"),
        ({"hidden_sizes": "64, 64"}, "hidden_sizes: expected a whole number"),
        ({"conv_filters": [8.5]}, "conv_filters: expected a whole number"),
        ({"activation": "rleu"}, "a Keras activation"),
        ({"dropout_rate": 10}, "from 0 to below 1"),
        ({"loss_function": "mse"}, "expected a function"),
        ({"action_size": 2}, "from label_spec"),
        ({"feature_spec": ["x"]}, "expected the likes of"),
        ({"label_spec": {"y": {"shape": [0]}}}, "fixed shape"),
        ({"label_spec": {"y": {"shape": [], "dtype": "string"}}}, "required numbers"),
        ({"label_spec": {"chunk_mask": {"shape": [4]}}}, "nothing but"),
        ({"label_spec": CHUNKS | {"grip": {"shape": [3]}}}, r"starts with \[4\]"),
        ({"feature_spec": {"x": {"shape": [8, 8], "data_format": "png"}}}, "height, width"),
        ({"image_encoder": layers.VisionTower}, "no picture to encode"),
        ({"image_encoder": "timm/resnet18.a1_in1k"}, "@PretrainedEncoder"),
        ({"action_decoder": layers.TransformerTrunk}, "an ActionDecoder class"),
        ({"action_decoder": layers.MDNDecoder, "label_spec": CHUNKS}, "neither mask steps"),
        ({"action_decoder": FLOW, "action_parts": {"y": {"loss": "huber"}}}, "a loss of its own"),
        (
            {
                "trunk": layers.TransformerTrunk,
                "feature_spec": FEATURES | {"x_mask": {"shape": []}},
            },
            "the dtype 'bool'",
        ),
        ({"trunk": layers.TransformerTrunk, "episode_window": t2r.EpisodeWindow(2)}, "axis of 2"),
    ],
)
def test_what_cannot_work_is_refused_when_the_model_is_built(options, message):
    with pytest.raises((ConfigError, SpecError), match=message):
        general(**options).build()


def test_a_trained_layer_is_not_silently_reset():
    trained = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(2, 3)])
    with pytest.raises(ConfigError, match="PretrainedEncoder"):
        general({"eye": CAMERA}, image_encoder=trained)


def test_a_decoder_takes_the_noise_that_it_is_given():
    model = general(action_decoder=FLOW)
    x, noise = tf.zeros([2, 3]), tf.constant([[1.0, 0], [-1, 0]])
    first, second = model.predict_fn({"x": x, "sampling_noise": noise})["y"]
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(*model.predict_fn({"x": x})["y"])
