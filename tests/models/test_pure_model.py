import keras
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import models
from tensor2robot.models import compilation
from tensor2robot.models.results import terms_of
from tensor2robot.models.tpu_model_wrapper import precision
from tests.support.toys import Reach

pytestmark = pytest.mark.both_engines


def test_given_weights_stand_in_and_get_gradients_while_the_variables_stay():
    pure = Reach(lambda: keras.layers.Dense(2, kernel_initializer="zeros")).pure
    batch = pure.check({"state": np.float32([[1, 2, 3]])}, {"action": np.float32([[6, 4]])}, "eval")
    weights = {"kernel": tf.ones([3, 2])}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        forward = pure.apply(*batch, "eval", weights=weights)
    assert forward.loss == 2
    np.testing.assert_array_equal(tape.gradient(forward.loss, weights)["kernel"][:, 1], [2, 4, 6])
    assert pure.apply(*batch, "eval").loss == 26
    assert pure.loss(*batch, forward.outputs, "eval").loss == 2


def test_masked_and_plain_terms_of_a_metric_pool_exactly_over_batches():
    class Masked(Reach):
        def model_train_fn(self, features, labels, *args):
            masked = models.weighted_mean(labels.action, features.state)
            return 3 * masked + tf.reduce_mean(labels.action)

    model = Masked(shape=(2,))
    mask, values = np.float32([[1, 1], [0, 0], [1, 0]]), np.float32([[1, 2], [4, 8], [15, 30]])

    def pooled(*splits):
        batches = zip(np.split(mask, splits), np.split(values, splits), strict=True)
        found = [model.compute_metrics({"state": m}, {"action": v})["loss"] for m, v in batches]
        totals, counts = np.sum([terms_of(mean) for mean in found], 0).T
        return np.sum(totals / counts)

    assert [pooled(), pooled(1), pooled(1, 2)] == pytest.approx([3 * 6 + 10] * 3)


def test_a_mixed_precision_model_predicts_in_float32():
    with precision("mixed_bfloat16"):
        model = Reach(lambda: keras.Sequential([keras.layers.Dense(2, kernel_initializer="ones")]))
        model.build()
    state = np.float32([[1, 1e-3, 0]])  # In bfloat16, the sum is 1.
    assert model.predict_fn({"state": state})["inference_output"][0, 0] == np.float32(1.001)
    batch = model.pure.check({"state": state}, None, "eval")
    assert model.pure.apply(*batch, "eval", with_loss=False).outputs["inference_output"][0, 0] == 1


@pytest.mark.skipif(not hasattr(keras, "StatelessScope"), reason="fakes Keras 3's GPU probe")
def test_with_a_gpu_in_sight_only_plain_training_uses_cudnn(monkeypatch):
    pure = Reach(lambda: keras.layers.LSTM(2), (4, 3)).pure
    monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)

    def uses_cudnn(mode, **options):
        def run():
            return pure.apply(*pure.example(mode), mode, **options).outputs

        return bool(compilation.first_op(run, lambda op: "Cudnn" in op))

    assert uses_cudnn("train")
    assert not uses_cudnn("infer") and not uses_cudnn("train", weights={})
    assert pure.op_that_avoids_xla()  # Otherwise its tasks would be vectorised, which fails.
