import functools

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import preprocessors as pp
from tensor2robot.errors import ConfigError
from tensor2robot.randomness import seed_scope
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tensor2robot.specs import make_random_numpy

FEATURES = {
    "camera": Spec((2, 4, 4, 3), tf.float32, data_format="jpeg"),
    "wrist": Spec((4, 4, 3), tf.uint8, data_format="png"),
    "depth": Spec((4, 4, 1), tf.float32, data_format="png"),
    "joints": Spec(3, tf.float32),
}
LABELS = {"action": Spec(2, tf.float32)}


def create(features=FEATURES, **kwargs):
    depth = {"depth_keys": ["depth"]} if "depth" in features else {}
    return pp.ImagePreprocessor(lambda _: features, lambda _: LABELS, **depth | kwargs)


def augmenting(**kwargs):
    colours = functools.partial(
        pp.ApplyPhotometricImageDistortions, random_hue=True, random_noise_level=0.1
    )
    return create(
        input_size=(12, 10),
        crop_size=(8, 8),
        flip_left_right=True,
        image_distortion_fn=colours,
        depth_distortion_fn=pp.ApplyDepthImageDistortions,
        **kwargs,
    )


def batch_for(preprocessor, size=6):
    specs = preprocessor.get_in_feature_specification("train"), LABELS
    features, labels = make_random_numpy(specs, batch_size=6, seed=0)
    return tf.nest.map_structure(lambda x: x[:size], (features, labels))


def test_in_specs_are_what_cameras_deliver():
    specs = create(input_size={"camera": (12, 10)}).get_in_feature_specification("infer")
    assert specs.camera == Spec((2, 12, 10, 3), tf.uint8)
    assert specs.wrist == Spec((4, 4, 3), tf.uint8)
    assert specs.depth == Spec((4, 4, 1), tf.uint16)


def test_outside_training_images_are_only_cropped_centrally_and_resized():
    preprocessor = augmenting(depth_range=(0.05, 2.0), mixup_alpha=1.0)
    raw, _ = batch_for(preprocessor)
    features, _ = preprocessor.preprocess(raw, None, "infer")
    halved = raw.camera[:, :, 2:10, 1:9].reshape(6, 2, 4, 2, 4, 2, 3).mean((3, 5))
    np.testing.assert_allclose(features.camera, halved / 255, atol=1e-6)
    halved = raw.wrist[:, 2:10, 1:9].reshape(6, 4, 2, 4, 2, 3).mean((2, 4))
    np.testing.assert_allclose(features.wrist, halved, atol=0.501)
    nearest = raw.depth[:, 3:10:2, 2:9:2] / 1000
    np.testing.assert_allclose(features.depth, np.maximum(nearest, 0.05), rtol=1e-6)
    np.testing.assert_array_equal(features.joints, raw.joints)


def test_colour_and_depth_stay_aligned_in_training():
    preprocessor = create(input_size=(9, 9), crop_size=(4, 4), flip_up_down=True, depth_unit=1.0)
    raw, labels = batch_for(preprocessor)
    raw.depth = raw.wrist[..., :1].astype(np.uint16)
    with seed_scope(0):
        features, _ = preprocessor.preprocess(raw, labels, "train")
    np.testing.assert_array_equal(features.depth, features.wrist[..., :1])
    assert not np.array_equal(features.wrist, raw.wrist[:, 2:6, 2:6])


@pytest.mark.both_engines
def test_training_is_stateless_and_takes_a_batch_of_any_size():
    preprocessor = augmenting(mixup_alpha=0.4)

    def train(features, labels, seed):
        with seed_scope(seed):
            return preprocessor.preprocess(features, labels, "train")

    batch = batch_for(preprocessor)
    signature = tf.nest.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), batch)
    traced = tf.function(train, [*signature, tf.TensorSpec([], tf.int32)], autograph=False)
    (first, labels), (again, _), (other, _) = (traced(*batch, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.camera, again.camera)
    assert not np.array_equal(first.camera, other.camera)
    assert not np.array_equal(labels.action, batch[1]["action"])
    assert traced(*batch_for(preprocessor, 0), 1)[0].camera.shape == (0, 2, 4, 4, 3)


def test_inference_converts_to_litert_built_in_ops():
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    first = augmenting(depth_range=(0.05, 2.0))
    preprocessor = pp.NormalizingPreprocessor(
        lambda _: FEATURES, lambda _: LABELS, lambda **_: first
    )
    raw, labels = batch_for(preprocessor)
    preprocessor.fit([(raw, labels)])

    @tf.function(autograph=False)
    def serve(**inputs):
        features, _ = preprocessor.preprocess(inputs, None, "infer")
        return preprocessor.postprocess({**features, "action": features.joints[:, :2]})

    specs = {k: tf.TensorSpec((None, *v.shape[1:]), v.dtype, k) for k, v in raw.items()}
    function = serve.get_concrete_function(**specs)
    module = tf.Module()
    module.serve = serve
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
    found = litert.Interpreter(model_content=converter.convert()).get_signature_runner()(**raw)
    for key, expected in function(**raw).items():
        np.testing.assert_allclose(found[key], expected, atol=1 if key == "wrist" else 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"crop_size": (8, 8)}, "at most .4, 4. for 'camera'.*Set input_size"),
        ({"input_size": 64}, r"input_size: expected \(height, width\), found 64"),
        ({"input_size": {"camra": (8, 8)}}, "Did you mean 'camera'"),
        ({"image_keys": ["wrst"]}, "Did you mean 'wrist'"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        create(**arguments).get_in_feature_specification("train")


def test_mixup_refuses_padded_sequences():
    preprocessor = create({"path": Spec(2, tf.float32, is_sequence=True)}, mixup_alpha=1.0)
    with pytest.raises(ConfigError, match="'path' is a sequence"):
        preprocessor.preprocess(*batch_for(preprocessor), "train")
