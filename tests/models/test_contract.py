import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tensor2robot as t2r
from tensor2robot import randomness
from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.models import TPUT2RModelWrapper, log_loss, mean_squared_error
from tensor2robot.specs import make_random_numpy
from tests.support.jobs import train
from tests.support.toys import Reach, normalized_mlp

pytestmark = pytest.mark.both_engines


def batch(model, mode="train", size=6):
    specs = model.get_feature_specification(mode), model.get_label_specification(mode)
    return [make_random_numpy(part, size, seed=seed) for seed, part in enumerate(specs)]


def test_paths_depend_on_neither_counters_nor_keras_version():
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.parts = [layers.Conv1D(2, 1, use_bias=False), layers.GRU(2, use_bias=False)]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    def network():
        plain = [layers.Dense(2, use_bias=False) for _ in range(2)]
        return keras.Sequential([Block(), *plain, layers.Dense(2, use_bias=False, name="head")])

    for _ in range(2):
        assert list(Reach(network, (4, 3)).named_variables) == [
            "block/parts/0/kernel",
            "block/parts/1/cell/kernel",
            "block/parts/1/cell/recurrent_kernel",
            "dense/kernel",
            "dense_1/kernel",
            "head/kernel",
        ]


def test_methods_work_under_a_users_own_tape():
    model = Reach()
    features, labels = batch(model)
    with tf.GradientTape() as tape:
        outputs = model.inference_network_fn(features, labels, "train")
        loss = model.model_train_fn(features, labels, outputs, "train")
    result = model.compute_gradients(features, labels)
    expected = tape.gradient(loss, model.trainable_variables)
    for found, gradient in zip(result.gradients, expected, strict=True):
        np.testing.assert_allclose(found, gradient, rtol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.BatchNormalization(momentum=0.8),
        lambda: layers.BatchNormalization(axis=1, scale=False, center=False),
        lambda: keras.Sequential([layers.Masking(0.0), layers.BatchNormalization()]),
        layers.LayerNormalization,
        lambda: layers.LayerNormalization(axis=1),
    ],
)
def test_normalisation_does_what_keras_does(make):
    model = Reach(make, (4, 3), action_size=(4, 3))
    for variable in model.trainable_variables:
        variable.assign(np.linspace(0.5, 2, variable.shape[0], dtype=np.float32))
    features, labels = batch(model)
    features.state[0, 2:] = 0
    result = model.compute_gradients(features, labels) if model.trainable_variables else None
    forward = model.pure.apply(*model.pure.check(features, labels, "train"), "train")
    updates = result.updates if result else model.pure.moving_average_updates(forward.statistics)

    expected = model.network(features.state, training=True)
    np.testing.assert_allclose(forward.outputs["inference_output"], expected, atol=1e-4)
    for path, value in updates.items():
        np.testing.assert_allclose(value, model.named_variables[path].numpy(), atol=1e-5)
    found = model.predict_fn(features)["inference_output"]
    np.testing.assert_allclose(found, model.network(features.state, training=False), atol=1e-4)


def test_dropout_is_a_function_of_seed_and_step():
    model = Reach(normalized_mlp)

    def loss(seed, step):
        with randomness.seed_scope(seed, step):
            return float(model.compute_gradients(*batch(model)).loss)

    assert loss(0, 0) == loss(0, 0)
    assert len({loss(0, 0), loss(0, 1), loss(1, 0)}) == 3


def test_regularisers_are_added_to_the_loss():
    model = Reach(lambda: layers.Dense(2, kernel_regularizer=keras.regularizers.L2(0.5)))
    features, labels = batch(model)
    error = np.mean(np.square(model.network(features.state) - labels.action))
    expected = error + 0.5 * np.sum(np.square(model.named_variables["kernel"].numpy()))
    np.testing.assert_allclose(model.compute_gradients(features, labels).loss, expected, rtol=1e-5)


def test_python_control_flow_over_tensors_can_be_traced():
    class Branching(Reach):
        def model_train_fn(self, features, labels, outputs, *args):
            loss = super().model_train_fn(features, labels, outputs, *args)
            if loss > 0:
                loss = loss * 2
            return loss

    model = Branching()
    expected = model.compute_gradients(*batch(model)).loss
    found = tf.function(model.compute_gradients, autograph=False)(*batch(model)).loss
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("inference_network_fn", tf.ones(2), "must return a dict of tensors"),
        ("model_train_fn", None, "must return a loss or"),
        ("model_train_fn", tf.ones(2), "scalar loss, found shape"),
        ("model_train_fn", tf.ones([]), "depends on no trainable variable"),
    ],
)
def test_a_wrong_result_names_its_method(method, result, message):
    model = type("Mine", (Reach,), {method: lambda *_: result})()
    with pytest.raises(ConfigError, match=message):
        model.compute_gradients(*batch(model))


def test_losses_match_numpy_and_refuse_to_broadcast():
    y, p = np.float32([[0, 1], [1, 1]]), np.float32([[0.2, 0.7], [0.9, 0.4]])
    np.testing.assert_allclose(mean_squared_error(y, p, [2, 0]), 2 * np.mean((y - p)[0] ** 2), 1e-6)
    assert mean_squared_error(y, p, [0, 0]) == 0
    assert mean_squared_error([0.0, 0.0], [1.0, 3.0], weights=[[1], [0]]) == 1
    np.testing.assert_allclose(log_loss(y, p), -np.log([0.8, 0.7, 0.9, 0.4]).mean(), 1e-5)
    with pytest.raises(SpecError, match="labels' shape"):
        mean_squared_error(y[:, 0], p[:, :1])


def test_classification_metrics_count_over_the_batch():
    class Threshold(t2r.ClassificationModel):
        state_specification = label_specification = t2r.ExtendedTensorSpec(1, tf.float32)

        def a_func(self, features, scope):
            return {"a_predicted": features.state}

    features = Threshold().pack_state_to_feature_spec(np.float32([[0.9], [0.8], [0.1], [0.7]]))
    metrics = Threshold().compute_metrics(features, {"classes": np.float32([[1], [0], [1], [0]])})
    ratios = {name: float(total / count) for name, (total, count) in metrics.items()}
    found = [ratios[f"eval_{name}"] for name in ("accuracy", "precision", "recall")]
    np.testing.assert_allclose(found, [1 / 4, 1 / 3, 1 / 2], rtol=1e-6)
    assert list(Threshold().predict_fn(features)) == ["prediction"]


def test_the_general_model_joins_images_and_vectors_and_masks_chunks():
    model = t2r.GeneralRegressionModel(
        {"camera": {"shape": [2, 8, 8, 3], "data_format": "png"}, "joints": {"shape": [2, 3]}},
        {"action": {"shape": [4, 2]}, "chunk_mask": {"shape": [4]}},
        hidden_sizes=[4],
        conv_filters=[2],
    )
    features, labels = batch(model)
    labels.chunk_mask[:] = [1, 1, 0, 0]
    outputs = model.predict_fn(features)
    expected = np.mean(np.square(outputs["action"] - labels.action)[:, :2])
    np.testing.assert_allclose(model.compute_gradients(features, labels).loss, expected, rtol=1e-5)
    assert model.get_feature_specification_for_packing("infer").camera.dtype == tf.uint8


def test_an_image_spec_of_another_dtype_is_refused():
    image = {"shape": [8, 8, 3], "dtype": "int32", "data_format": "png"}
    model = t2r.GeneralRegressionModel({"camera": image}, {"y": {"shape": [1]}})
    with pytest.raises(SpecError, match="'camera': expected uint8, uint16 or a float dtype"):
        model.get_feature_specification_for_packing("train")


def test_the_general_model_ignores_the_order_of_its_specs():
    def predict(order):
        keras.utils.set_random_seed(0)
        specs = [{key: {"shape": [1]} for key in keys[::order]} for keys in ("az", "by")]
        features = {"a": np.float32([[1]]), "z": np.float32([[-2]])}
        outputs = t2r.GeneralRegressionModel(*specs, [4]).predict_fn(features)
        return {key: float(value[0, 0]) for key, value in outputs.items()}

    assert predict(1) == predict(-1)


def test_layers_that_would_not_be_trained_are_refused():
    outside = layers.Dense(3, name="stray")

    class Borrowing(Reach):
        def inference_network_fn(self, features, *args):
            return {"inference_output": self.network(outside(features.state))}

    with pytest.raises(ConfigError, match=r"stray/kernel.* neither trained nor checkpointed"):
        Borrowing().compute_gradients(*batch(Borrowing()))


def test_a_model_with_an_override_that_nothing_calls_does_not_train(tmp_path):
    class Old(Reach):
        def create_optimizer(self):
            return keras.optimizers.SGD()

    for model in (Old(), TPUT2RModelWrapper(Old())):
        with pytest.raises(ConfigError, match=r"Old.create_optimizer would never run"):
            train(model, tmp_path, 1)
    model = Old()
    model.create_optimizer_fn = model.create_optimizer
    assert train(model, tmp_path, 1).step == 1


def test_a_batch_norm_whose_own_call_would_not_run_is_refused():
    class Doubled(layers.BatchNormalization):
        def call(self, inputs, training=None):
            return 2 * super().call(inputs, training)

    with pytest.raises(ConfigError, match=r"Doubled.call would never run"):
        Reach(lambda: keras.Sequential([layers.Dense(2), Doubled()])).build()


@pytest.mark.parametrize("is_shared", [False, True], ids=["two models", "one model"])
def test_passes_that_overlap_in_two_threads_leave_keras_as_it_was(is_shared):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    pauses = []

    class Pausing(Reach):
        def inference_network_fn(self, *args):
            if pauses:
                announce, wait_for = pauses.pop(0)
                announce.set()
                wait_for.wait(0.2)  # One model's passes take turns, so this may not come.
            return super().inference_network_fn(*args)

    def run(pure):
        pure.apply(*pure.example("eval"), "eval")

    def patched():
        owners = [*first.layers.values(), *second.layers.values()]
        method = keras.random.SeedGenerator.next if hasattr(keras, "random") else None
        return method, ["add_loss" in vars(layer) for layer in owners]

    first = Pausing().pure
    second = first if is_shared else Pausing().pure
    before = patched()
    pauses += [(first_is_in, second_is_in), (second_is_in, first_is_out)]
    thread = threading.Thread(target=lambda: first_is_in.wait() and run(second))
    thread.start()
    run(first)
    first_is_out.set()
    thread.join()
    assert not pauses and patched() == before
