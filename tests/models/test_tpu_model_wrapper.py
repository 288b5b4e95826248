import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.models import TPUT2RModelWrapper
from tensor2robot.specs import make_random_numpy
from tests.support.toys import Reach

pytestmark = pytest.mark.both_engines


def batch_for(model):
    preprocessor = model.preprocessor
    features = make_random_numpy(preprocessor.get_in_feature_specification("train"))
    labels = make_random_numpy(preprocessor.get_in_label_specification("train"))
    return features, labels


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("create", [Reach, lambda: MAMLModel(Reach())])
def test_gradients_are_the_bare_models_but_for_rounding(create, in_bfloat16):
    wrapper, bare = TPUT2RModelWrapper(create(), in_bfloat16), create()
    for path, variable in wrapper.named_variables.items():
        bare.named_variables[path].assign(variable.numpy())
    batch = batch_for(bare)
    narrow = wrapper.preprocessor.preprocess(*batch, "train")
    assert {tensor.dtype for tensor in tf.nest.flatten(narrow)} == {tf.bfloat16}
    found, expected = wrapper.compute_gradients(*narrow), bare.compute_gradients(*batch)
    for ours, theirs in zip(found.gradients, expected.gradients, strict=True):
        assert ours.dtype == tf.float32
        np.testing.assert_allclose(ours, theirs, atol=0.05)
    dtype = wrapper.named_layers["dense"].compute_dtype
    assert dtype == ("bfloat16" if in_bfloat16 else "float32")
    assert keras.mixed_precision.global_policy().name == "float32"


def test_it_adapts_only_if_its_model_does():
    assert not hasattr(TPUT2RModelWrapper(Reach()), "adapt_fn")
    wrapper, (features, labels) = TPUT2RModelWrapper(MAMLModel(Reach())), batch_for(Reach())
    outputs = wrapper.act_fn(wrapper.adapt_fn(features, labels), features)
    assert outputs["inference_output"].shape == (2, 2)


def test_mistakes_are_refused():
    with pytest.raises(ConfigError, match="around the meta model"):
        MAMLModel(TPUT2RModelWrapper(Reach())).build()
    used = Reach()
    used.build()
    with pytest.raises(ConfigError, match="train_in_bfloat16 reached no layer"):
        TPUT2RModelWrapper(used, train_in_bfloat16=True).build()
