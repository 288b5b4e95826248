import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import randomness
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.meta_learning.experiments import runs
from tensor2robot.research import qtopt
from tensor2robot.research.qtopt.environment import ACTION_SIZES
from tensor2robot.research.qtopt.model import cross_entropy_search
from tests.support import small
from tests.support.toys import Reach


def test_many_actions_score_as_each_does_alone_with_one_pass_over_the_image(monkeypatch):
    model = qtopt.GraspingCritic(action_batch_size=3, **small.CRITIC)
    features, _ = small.batch(model, "infer")
    network, sizes = model.network["q"], []
    encode = network.encode
    monkeypatch.setattr(network, "encode", lambda x, *a: sizes.append(len(x)) or encode(x, *a))
    together = model.predict_fn(features)["q_predicted"]
    assert sizes == [2]
    alone = t2r.TensorSpecStruct(
        state=features.state, action={key: value[:, 1] for key, value in features.action.items()}
    )
    np.testing.assert_allclose(model.q_func(alone, "eval")["q_predicted"], together[:, 1:2], 1e-5)


def test_the_search_finds_each_examples_own_peak():
    peaks = np.float32([[0.5, -0.2], [-0.7, 0.9]])

    def score(actions):
        return -tf.reduce_sum(tf.square(actions - peaks[:, None]), -1)

    actions, scores = cross_entropy_search(score, 2, [0, 0], num_iterations=5)
    np.testing.assert_allclose(actions, peaks, atol=0.03)
    np.testing.assert_allclose(scores, score(actions[:, None])[:, 0])


@pytest.mark.parametrize("logits", [(1.0, -1.0), (-1.0, 1.0)])
def test_a_target_is_the_reward_and_the_lesser_lagged_value_unless_done(logits):
    model = small.qt_opt(discount=0.5)
    for network, logit in zip(model.network["lagged"], logits, strict=True):
        network.head[-1].set_weights([np.zeros((8, 1)), np.array([logit])])
    state = small.batch(model)[0].next_state
    found = model.bellman_targets(state, tf.constant([[0.1], [1.0]]), tf.constant([[0.0], [1.0]]))
    np.testing.assert_allclose(found, [[0.1 + 0.5 / (1 + np.e)], [1.0]], rtol=1e-6)


def test_a_time_limit_does_not_stop_the_bootstrap(tmp_path):
    model = small.qt_opt()
    specs = runs.get_record_specs(model.preprocessor)
    step = t2r.specs.make_constant_numpy(specs, 0, batch_size=None)
    del step["terminated"]

    def loss(name, **ending):
        record = {**step, **ending}
        with t2r.RecordWriter(tmp_path / name, {key: specs[key] for key in record}) as writer:
            writer.write(record)
        data = t2r.DefaultRecordInputGenerator(tmp_path / name, batch_size=1)
        data.set_specification_from_model(model, "eval")
        ((features, labels),) = data.create_dataset_input_fn("eval")()
        with randomness.seed_scope(0):
            return float(model.loss_fn(features, labels, {"q_predicted": tf.constant([[0.1]])}))

    going_on, ended = loss("going_on", done=[0.0]), loss("ended", done=[1.0])
    assert going_on > ended
    assert loss("truncated", done=[1.0], terminated=False) == going_on
    assert loss("terminated", done=[1.0], terminated=True) == ended


def test_the_lagged_networks_start_as_copies_and_then_follow_each_other():
    model = small.qt_opt(lag_decay=0.75)
    assert all(path.startswith("q/") for path in model.named_trainable_variables)
    paths = [f"{network}/image/0/kernel" for network in ("q", "lagged/0", "lagged/1")]
    ours, first, second = (model.named_variables[path].numpy() for path in paths)
    np.testing.assert_array_equal(
        model.compute_gradients(*small.batch(model)).updates[paths[2]], ours
    )
    model.named_variables["lag/count"].assign(1000)
    updates, expected = model.compute_gradients(*small.batch(model)).updates, (3 * first + ours) / 4
    np.testing.assert_allclose(updates[paths[1]], expected, atol=1e-6)
    np.testing.assert_allclose(updates[paths[2]], (3 * second + expected) / 4, atol=1e-6)


def test_a_mirrored_transition_keeps_its_action_pointing_at_the_same_pixel():
    model = qtopt.QTOptModel(
        action_sizes=ACTION_SIZES, preprocessor_cls=qtopt.MirroringPreprocessor, **small.CRITIC
    )
    specs = model.preprocessor.get_in_feature_specification("train")
    features = t2r.specs.make_constant_numpy(specs, 1, batch_size=32)
    features["state/image"][:, 0, -1] = features["next_state/image"][:, 0, -1] = 255
    with randomness.seed_scope(0):
        found, _ = model.preprocessor.preprocess(features, None, "train")
    _, rows, columns = np.nonzero(found.state.image[..., 0] == 1)
    x, y = np.sign(columns - 3.5), np.sign(3.5 - rows)
    assert len(set(zip(x, y, strict=True))) == 4
    np.testing.assert_array_equal(found.action.world_vector, np.c_[x, y, np.ones(32)])
    np.testing.assert_array_equal(found.action.vertical_rotation[:, 0], x * y)
    np.testing.assert_array_equal(found.next_state.image, found.state.image)


class TwoLosses(t2r.GeneralRegressionModel):
    """Over (kernel, bias), their gradients are (1, 0) and (−1, 1). The rest's is (10, 0)."""

    def __init__(self, **options):
        super().__init__({"x": {"shape": [1]}}, {"y": {"shape": [1]}}, **options)

    def create_network(self):
        return keras.layers.Dense(1)

    def a_func(self, features, mode):
        return {"inference_output": self.network(tf.constant([[1.0], [0.0]]))}

    def model_train_fn(self, features, labels, outputs, *args):
        both, bias = tf.unstack(outputs["inference_output"][:, 0])
        losses = [both - bias, 2 * bias - both]
        return sum(losses) + 10 * (both - bias), {"pcgrad_losses": losses}


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"use_per_variable_impl": False}, [10.5, 1.5]),  # (0.5, 0.5) + (0, 1) + (10, 0)
        ({}, [10, 1]),  # The kernel's two gradients cancel each other.
        ({"use_per_variable_impl": False, "denylist": ["bi*"]}, [10, 1]),
    ],
)
def test_pcgrad_matches_a_hand_calculation(options, expected):
    model = TwoLosses(gradients_fn=qtopt.PCGrad(**options))
    gradients = model.compute_gradients(*small.batch(model)).gradients
    found = dict(zip(model.named_trainable_variables, gradients, strict=True))
    np.testing.assert_allclose([found["kernel"][0, 0], found["bias"][0]], expected, atol=1e-6)


def test_pcgrad_trains_through_the_trainer(tmp_path):
    model = TwoLosses(
        gradients_fn=qtopt.PCGrad(use_per_variable_impl=False),
        create_optimizer_fn=lambda: keras.optimizers.SGD(1.0),
    )
    t2r.train_eval_model(model, t2r.DefaultRandomInputGenerator(), None, 2, tmp_path)
    np.testing.assert_allclose(model.named_variables["bias"].numpy(), [-3], atol=1e-5)


def test_pcgrad_is_refused_where_it_would_do_nothing():
    model = Reach(gradients_fn=qtopt.PCGrad())
    with pytest.raises(ConfigError, match="pcgrad_losses"):
        model.compute_gradients(*small.batch(model))
    with pytest.raises(ConfigError, match="gradients_fn"):
        MAMLModel(model)
