"""What `TaskModel` does for every learner."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import meta_learning as meta
from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import pure_task_model
from tests.support.meta import assert_all_close, gradients, random_batch
from tests.support.toys import Reach, mlp, normalized_mlp


def nearest(base, **options):
    keras.utils.set_random_seed(0)
    return meta.TaskModel(base, meta.NearestNeighborLearner(), **options)


def samples(count, shape=(3,), seed=0):
    random = np.random.default_rng(seed)
    return (
        {"state": np.float32(random.normal(size=(count, *shape)))},
        {"action": np.float32(random.normal(size=(count, 2)))},
    )


@pytest.mark.both_engines
def test_the_nearest_neighbour_of_a_demonstrated_sample_is_itself():
    model, (features, labels) = nearest(Reach(normalized_mlp)), samples(20)
    found = model.act_fn(model.adapt_fn(features, labels), features)
    np.testing.assert_array_equal(found["inference_output"], labels["action"])


@pytest.mark.both_engines
def test_batch_norm_averages_follow_the_demonstrations():
    def network():
        return keras.Sequential([keras.layers.BatchNormalization(momentum=0.9), mlp()])

    model = nearest(Reach(network))
    features, labels = random_batch(model)
    updates = gradients(model, features, labels, traced=True).updates
    expected = 0.1 * features.condition.features.state.mean((0, 1))
    np.testing.assert_allclose(updates["batch_normalization/moving_mean"], expected, atol=1e-6)


def test_no_demonstrations_give_the_base_models_answer_and_say_that_all_is_new():
    model, (features, _) = nearest(Reach(normalized_mlp)), samples(4)
    found = model.act_fn(model.adapt_fn(*samples(0)), features)
    assert np.all(found.pop("novelty") > 1)
    assert_all_close(found, model.base_model.predict_fn(features))


def test_classes_are_answered_as_logits():
    class Classifier(Reach):
        def get_label_specification(self, mode):
            return {"kind": t2r.ExtendedTensorSpec((), tf.int64)}

        def model_train_fn(self, features, labels, outputs, *args):
            logits = outputs["inference_output"]
            return tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels.kind, logits)
            )

    model, features, kinds = nearest(Classifier()), samples(4)[0], np.int64([1, 0, 0, 1])
    found = model.act_fn(model.adapt_fn(features, {"kind": kinds}), features)
    np.testing.assert_array_equal(np.argmax(found["inference_output"], 1), kinds)


def test_a_base_model_that_cannot_work_is_refused_when_it_is_built():
    class TwoLabels(Reach):
        def get_label_specification(self, mode):
            return dict.fromkeys(["action", "velocity"], t2r.ExtendedTensorSpec(2, tf.float32))

    class OtherLoss(Reach):
        def model_train_fn(self, features, labels, outputs, *args):
            return tf.reduce_mean(tf.square(self.network(features.state) - labels.action))

    with pytest.raises(ConfigError, match="predicted_labels"):
        nearest(TwoLabels()).build()
    nearest(TwoLabels(), predicted_labels={"inference_output": "action"}).build()
    with pytest.raises(ConfigError, match="reads none of them"):
        nearest(OtherLoss()).build()
    with pytest.raises(ConfigError, match="has no embedding"):
        nearest(Reach(keras.layers.LayerNormalization, action_size=3)).build()
    with pytest.raises(ConfigError, match="instance of Learner"):
        meta.TaskModel(Reach(), meta.MetaSGDInnerLoop())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda base: meta.TaskModel(base, meta.KernelLearner()),
        nearest,
        lambda base: meta.MAMLModel(base, inner_loop=meta.ANILInnerLoop()),
        lambda base: meta.MAMLModel(base, inner_loop=meta.RidgeInnerLoop()),
    ],
    ids=["kernel", "nearest", "anil", "ridge"],
)
def test_novelty_is_below_one_on_new_episodes_and_above_it_away_from_them(wrap):
    def episode(offset):
        path = np.linspace(-1, 1, 200)
        return np.float32(np.stack([path, 0 * path + offset, 0 * path], 1))

    keras.utils.set_random_seed(0)
    model, shown = wrap(Reach()), np.concatenate([episode(0.05 * n) for n in range(5)])
    state = model.adapt_fn({"state": shown}, {"action": shown[:, :2]})

    def novelty(offset):
        return model.act_fn(state, {"state": episode(offset)})["novelty"].numpy()

    assert novelty(0.1).max() < 0.1
    assert novelty(0.1).max() < np.median(novelty(0.125)) < novelty(0.4).max() < 1
    assert novelty(4).min() > 1


def test_a_learner_with_no_fixed_embedding_gives_no_novelty():
    for model in (meta.MAMLModel(Reach()), nearest(Reach(), with_novelty=False)):
        assert list(model.act_fn(model.adapt_fn(*samples(3)), samples(1)[0])) == [
            "inference_output"
        ]


@pytest.mark.onednn
@pytest.mark.parametrize(
    "wrap",
    [
        lambda base: meta.TaskModel(base, meta.KernelLearner()),
        lambda base: meta.MAMLModel(base, inner_loop=meta.ANILInnerLoop(learning_rate=0.1)),
        lambda base: meta.MAMLModel(base, inner_loop=meta.MAMLInnerLoopGradientDescent(0.01)),
    ],
    ids=["kernel", "anil", "maml"],
)
def test_pictures_adapt_in_chunks_to_the_same_state(wrap, monkeypatch):
    def network():
        layers = keras.layers
        return keras.Sequential([layers.Conv2D(2, 5, 8), layers.Flatten(), layers.Dense(2)])

    model, shown = wrap(Reach(network, (20, 20, 3))), samples(75, (20, 20, 3))
    monkeypatch.setattr("tensor2robot.meta_learning.samples._CHUNK_VALUES", 1)
    assert (
        pure_task_model.choose_chunk_size(model.base_model.get_feature_specification("infer")) == 32
    )
    in_chunks, unadapted = model.adapt_fn(*shown), model.adapt_fn(*samples(0, (20, 20, 3)))
    monkeypatch.setattr(pure_task_model, "choose_chunk_size", lambda specs: None)
    asked = samples(3, (20, 20, 3), seed=1)[0]
    expected = model.act_fn(model.adapt_fn(*shown), asked)
    assert_all_close(model.act_fn(in_chunks, asked), expected, atol=1e-4)
    plain = model.base_model.predict_fn(asked)["inference_output"]
    np.testing.assert_allclose(model.act_fn(unadapted, asked)["inference_output"], plain, atol=1e-5)
    assert np.abs(plain - expected["inference_output"]).max() > 0.01


class Sampler(Reach):
    """Trains its head in the loss, and calls it only to predict, as a flow model does."""

    def create_network(self):
        return {"encoder": keras.layers.Dense(4), "head": keras.layers.Dense(2)}

    def inference_network_fn(self, features, labels, mode, *args):
        context = self.network["encoder"](features.state)
        if mode == "train":
            return {"context": context}
        return {"context": context, "inference_output": self.network["head"](context)}

    def model_train_fn(self, features, labels, outputs, *args):
        target = labels.action - self.noise(tf.shape(labels.action))
        return tf.reduce_mean(tf.square(self.network["head"](outputs["context"]) - target))

    def noise(self, shape):
        return tf.random.stateless_normal(shape, randomness.next_seed())


def test_a_head_that_runs_only_when_predicting_adapts_and_answers():
    model = meta.MAMLModel(Sampler(), inner_loop=meta.MAMLInnerLoopGradientDescent(0.1))
    state = model.adapt_fn(*samples(8))
    assert np.abs(state["weights/head/bias"]).min() > 0
    assert model.predict_fn(random_batch(model)[0])["inference_output"].shape == (3, 5, 2)


def test_weights_that_the_inner_loss_ignores_are_announced(caplog):
    class Unscored(Sampler):
        def model_train_fn(self, features, labels, outputs, *args):
            return tf.reduce_mean(tf.square(outputs["context"]))

    meta.MAMLModel(Unscored()).adapt_fn(*samples(2))
    assert "does not depend on ['head/kernel', 'head/bias']" in caplog.text


@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_random_loss_is_not_divergence(is_seeded):
    base = Sampler()
    if not is_seeded:
        base.noise = tf.random.normal
    gentle = meta.MAMLModel(base, inner_loop=meta.MAMLInnerLoopGradientDescent(1e-3))
    reports = [gentle.adapt_fn(*samples(32)) for _ in range(12)]
    assert [(bool(r["report/diverged"]), int(r["report/best_step"])) for r in reports] == [
        (False, 1)
    ] * 12
    wild = meta.MAMLModel(base, inner_loop=meta.MAMLInnerLoopGradientDescent(100.0))
    assert wild.adapt_fn(*samples(32))["report/diverged"]
