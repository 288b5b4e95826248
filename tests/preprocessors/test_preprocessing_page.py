import gin
import numpy as np

from tensor2robot.models import GeneralRegressionModel
from tensor2robot.specs import make_random_numpy
from tests.support.docs import code_blocks


def test_the_configuration_composes_both_preprocessors_and_a_subclass_fits_in():
    gin.parse_config(code_blocks("preprocessing.md", "gin")[0])
    names = {}
    exec(code_blocks("preprocessing.md", "python")[0], names)

    preprocessor = GeneralRegressionModel().preprocessor
    specs = (
        preprocessor.get_in_feature_specification("train"),
        preprocessor.get_in_label_specification("train"),
    )
    raw, labels = make_random_numpy(specs, batch_size=4, seed=0)
    assert raw.camera.shape == (4, 48, 64, 3)
    raw.camera[:] = 102
    preprocessor.fit([(raw, labels)])
    features, _ = preprocessor.preprocess(raw, labels, "train")
    assert features.camera.shape == (4, 32, 32, 3)
    assert len(np.unique(features.camera[:, 0, 0, 0])) == 4
    np.testing.assert_allclose(np.std(features.joints, 0), 1, atol=1e-4)

    ticks = GeneralRegressionModel(preprocessor_cls=names["EncoderTicks"]).preprocessor
    batch = {"camera": raw.camera[:, :32, :32], "joints": np.full((4, 7), 1024)}
    np.testing.assert_array_equal(ticks.preprocess(batch, None, "infer")[0].joints, 0.25)


def test_the_example_of_action_parts_gives_the_network_ten_numbers():
    gin.parse_config(code_blocks("preprocessing.md", "gin")[1])
    assert GeneralRegressionModel().get_label_specification("train").action.shape == [10]
