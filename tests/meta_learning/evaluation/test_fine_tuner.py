import numpy as np

from tensor2robot.meta_learning import FineTuner
from tensor2robot.models import GeneralRegressionModel


def test_each_fine_tuning_fits_its_own_task_and_leaves_the_model_alone():
    model = GeneralRegressionModel({"x": {"shape": [1]}}, {"y": {"shape": [1]}}, hidden_sizes=[])
    before = [variable.numpy() for variable in model.trainable_variables]
    x, tuner = np.linspace(-1, 1, 20, dtype=np.float32)[:, None], FineTuner(model, batch_size=8)
    policies = {slope: tuner.fine_tune({"x": x}, {"y": slope * x}, 0.05, 500) for slope in (2, -3)}
    for slope, predict in policies.items():
        np.testing.assert_allclose(predict({"x": x})["inference_output"], slope * x, atol=0.02)
    for variable, value in zip(model.trainable_variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)
