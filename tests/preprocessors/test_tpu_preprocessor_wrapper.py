import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.preprocessors import NormalizingPreprocessor, TPUPreprocessorWrapper
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tensor2robot.specs import assert_equal, make_random_numpy


@pytest.mark.both_engines
def test_the_device_gets_bfloat16_and_no_optionals():
    features = {
        "image": Spec((2, 2, 3), tf.float32, data_format="png"),
        "joints": Spec(3, tf.float32),
        "force": Spec(1, tf.float32, is_optional=True),
        "step": Spec((), tf.int32),
    }
    inner = NormalizingPreprocessor(lambda _: features, lambda _: {"y": Spec(1, tf.bfloat16)})
    wrapper = TPUPreprocessorWrapper(inner)
    specs = (
        wrapper.get_in_feature_specification("train"),
        wrapper.get_in_label_specification("train"),
    )
    assert (specs[0].joints.dtype, specs[1].y.dtype) == (tf.float32, tf.float32)
    batch = make_random_numpy(specs, seed=0)
    wrapper.fit([batch])
    found, labels = wrapper.preprocess(*batch, "train")
    dtypes = {key: value.dtype for key, value in found.items()}
    assert dtypes == {"image": tf.bfloat16, "joints": tf.bfloat16, "step": tf.int32}
    assert_equal(wrapper.get_out_feature_specification("train"), found, ignore_batch=True)
    assert_equal(wrapper.get_out_label_specification("train"), labels, ignore_batch=True)
    np.testing.assert_allclose(np.abs(tf.cast(found.joints, tf.float32)), 1, atol=0.01)
    assert wrapper.get_state() == inner.get_state() != {}
