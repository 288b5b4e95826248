"""Ways of writing a base model that must work under MAML, or be refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import meta_learning as meta
from tensor2robot.errors import ConfigError
from tensor2robot.research.pose_env import PoseEnvContinuousMCModel
from tests.support.meta import assert_all_close, batch, gradients, random_batch
from tests.support.toys import Reach, mlp


def wrap(base_class, loop=None, **kwargs):
    keras.utils.set_random_seed(0)
    loop = loop or meta.MAMLInnerLoopGradientDescent(0.1)
    model = meta.MAMLModel(base_class(), inner_loop=loop, **kwargs)
    model.build()
    return model


def test_assigning_to_arguments_affects_no_other_pass():
    class Assigning(Reach):
        def inference_network_fn(self, features, *args):
            features.state = features.state * 2
            return super().inference_network_fn(features, *args)

        def model_train_fn(self, features, labels, outputs, *args):
            labels.action = labels.action * 2
            return super().model_train_fn(features, labels, outputs, *args)

    assigning, plain = (wrap(base, num_inner_loop_steps=2) for base in (Assigning, Reach))
    data = random_batch(plain, tasks=1)
    doubled = tf.nest.map_structure(lambda x: 2 * x, data)
    assert_all_close(gradients(assigning, *data).gradients, gradients(plain, *doubled).gradients)


def test_keras_random_draws_differ_between_passes_and_steps():
    class Noisy(Reach):
        def inference_network_fn(self, *args):
            draws.append(noise := keras.random.normal(()))
            return {
                "inference_output": super().inference_network_fn(*args)["inference_output"] + noise
            }

    draws = []
    model = wrap(Noisy)
    draws.clear()
    for step in range(2):
        gradients(model, *random_batch(model, tasks=1), step=step)
    assert len({float(draw) for draw in draws}) == len(draws) == 8


@pytest.mark.parametrize("container", [dict, t2r.TensorSpecStruct])
def test_outputs_reach_the_loss_as_the_model_returned_them(container):
    class Gaussian(Reach):
        def create_network(self):
            self.log_deviation = tf.Variable([0.1, 0.2, 0.3, 0.4, 0.5])  # As long as the queries.
            return mlp()

        def inference_network_fn(self, features, *args):
            nest = {"means": [self.network(features.state)], "spread": self.log_deviation * 1}
            return container(policy=nest, nothing=None)

        def model_train_fn(self, features, labels, outputs, *args):
            assert outputs["nothing"] is None and outputs["policy"]["spread"].shape == [5]
            error = tf.square(outputs["policy"]["means"][0] - labels.action)
            return tf.reduce_mean(error) + tf.reduce_sum(outputs["policy"]["spread"] ** 2)

    model = wrap(Gaussian)
    features, labels = random_batch(model, tasks=1)
    parts = [*features.values(), labels.action]
    expected = gradients(model, *batch(*(part[:, :3] for part in parts))).gradients
    features["condition/mask"], features["inference/mask"] = (
        np.arange(n)[None] < 3 for n in (4, 5)
    )
    assert_all_close(gradients(model, features, labels).gradients, expected)


def test_a_task_with_no_real_query_teaches_nothing():
    model = wrap(Reach)
    features, labels = random_batch(model, tasks=1)
    features["inference/mask"] = np.zeros((1, 5), bool)
    assert not any(g.any() for g in gradients(model, features, labels).gradients.values())


def test_serving_applies_the_bases_export_function_and_tolerates_masked_logits():
    class Clipped(Reach):
        def inference_network_fn(self, features, *args):
            masked = tf.fill(tf.shape(features.state), -np.inf)
            return {**super().inference_network_fn(features, *args), "logits": masked}

        def create_export_outputs_fn(self, features, outputs, *args):
            return {"inference_output": tf.clip_by_value(outputs["inference_output"], -0.1, 0.1)}

    model = wrap(Clipped)
    features, _ = random_batch(model, tasks=1)
    x, y, queries = (value[0] for value in features.values())
    state = model.adapt_fn({"state": x}, {"action": y})
    assert state["report/best_step"] == 1
    acted = model.act_fn(state, {"state": queries})["inference_output"]
    np.testing.assert_allclose(model.predict_fn(features)["inference_output"][0], acted, atol=1e-6)


@pytest.mark.parametrize("loop", [meta.LearnedLossInnerLoop, meta.RidgeInnerLoop])
def test_sequences_of_any_length_adapt(loop):
    class Sequences(Reach):
        def get_feature_specification(self, mode):
            return {"state": t2r.ExtendedTensorSpec(3, tf.float32, is_sequence=True)}

        def get_label_specification(self, mode):
            return {"action": t2r.ExtendedTensorSpec(2, tf.float32, is_sequence=True)}

    model = wrap(Sequences, loop())
    specs = [{k: tf.TensorSpec([None, None, n])} for k, n in (("state", 3), ("action", 2))]
    adapt = tf.function(model.adapt_fn, specs, autograph=False)
    assert (
        adapt({"state": tf.ones((2, 6, 3))}, {"action": tf.ones((2, 6, 2))})["report/best_step"]
        == 1
    )


def test_what_could_not_adapt_is_refused_before_training():
    class Traced(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(tf.ones((3, 2)))

        @tf.function(input_signature=[tf.TensorSpec([None, 3])])
        def apply(self, x):
            return x @ self.kernel

        def __call__(self, x, training):
            return self.apply(x)

    with pytest.raises(ConfigError, match=r"cannot adapt \['kernel'\]"):
        wrap(lambda: Reach(Traced))
    with pytest.raises(ConfigError, match="leave action_batch_size unset"):
        wrap(lambda: PoseEnvContinuousMCModel(action_batch_size=8))
