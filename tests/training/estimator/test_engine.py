import json
import signal

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot import training
from tensor2robot.checkpoints import default_init_from_checkpoint_fn, list_checkpoints
from tensor2robot.errors import ConfigError, DataError, NonFiniteError
from tensor2robot.export.versions import list_versions
from tensor2robot.models import piecewise_linear
from tensor2robot.preprocessors import NormalizingPreprocessor
from tests.support import jobs
from tests.support.jobs import ACTIONS, STATES, Events, Rows, by_hand, kernel, linear, loss_of
from tests.support.toys import Reach, normalized_mlp
from tests.training.estimator.helpers import summaries, train

pytestmark = pytest.mark.estimator


class CountRuns(tf.compat.v1.train.SessionRunHook):
    runs = 0

    def after_run(self, run_context, run_values):
        self.runs += 1


class Reporting(Reach):
    def model_train_fn(self, features, labels, inference_outputs, mode, config=None, params=None):
        outputs = inference_outputs["inference_output"]
        training.add_golden_tensor(outputs, "actions")
        loss = super().model_train_fn(features, labels, inference_outputs, mode)
        return loss, {"largest": tf.reduce_max(outputs)}

    def model_eval_fn(self, features, labels, *args):
        return {"streamed": tf.compat.v1.metrics.mean(labels.action)}

    def add_summaries(self, features, *args):
        tf.summary.scalar("new_style", tf.reduce_sum(features.state))
        tf.compat.v1.summary.scalar("old_style", tf.reduce_sum(features.state))


def test_steps_checkpoints_and_evaluations_match_the_same_done_by_hand(tmp_path):
    model = linear(piecewise_linear([0, 10], [0.1, 0.0]), clip=1.0, cls=Reporting)
    events, in_training, in_evaluation = Events(every_steps=5), CountRuns(), CountRuns()
    result = train(
        model,
        tmp_path,
        7,
        hooks=[events, in_training],
        evaluation={"eval": Rows(), "few": Rows(STATES[:5], ACTIONS[:5])},
        eval_hook_builders=[in_evaluation],
        eval_every_steps=4,
        run_config=tf.estimator.RunConfig(save_checkpoints_steps=3, keep_checkpoint_max=3),
    )
    weights = by_hand(7, lambda step: 0.1 - 0.01 * step, clip=1.0)
    np.testing.assert_allclose(kernel(tmp_path), weights[7], atol=1e-6)
    np.testing.assert_array_equal(model.named_variables["dense/kernel"], kernel(tmp_path))
    assert events.checkpoints == [0, 3, 4, 6, 7]
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [4, 6, 7]
    assert 5 in events.steps
    assert (in_training.runs, in_evaluation.runs) == (7, 2 * (6 + 2))
    exact = {"loss": pytest.approx(loss_of(weights[4])), "streamed": pytest.approx(ACTIONS.mean())}
    assert events.evaluations[4]["eval"] == exact
    few = loss_of(weights[7], STATES[:5], ACTIONS[:5])
    assert result.metrics["few"]["loss"] == pytest.approx(few, rel=1e-5)
    assert json.loads((tmp_path / "eval_few/metrics-7.json").read_text())["step"] == 7
    assert summaries(tmp_path)["learning_rate"][7] == pytest.approx(0.03)


def test_summaries_and_golden_values_equal_the_default_engines(tmp_path):
    options = {"model_summaries": True, "save_summary_steps": 2}
    for name, run in (("default", jobs.train), ("estimator", train)):
        hooks = [training.GoldenValuesHookBuilder()]
        run(linear(cls=Reporting), tmp_path / name, 3, hooks=hooks, **options)
    ours, theirs = (np.load(tmp_path / f"{n}/golden_values.npz") for n in ("estimator", "default"))
    assert set(ours) == set(theirs) >= {"actions", "largest", "loss"}
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=name)
    written = summaries(tmp_path / "estimator")
    assert written["new_style"][2] == written["old_style"][2] == pytest.approx(STATES[4:8].sum())
    assert written["largest"][2] == pytest.approx(ours["largest"][1])


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def run(folder, steps):
        model = Reach(normalized_mlp, preprocessor_cls=jobs.Jitter, use_avg_model_params=True)
        train(model, tmp_path / folder, steps, t2r.DefaultRandomInputGenerator(batch_size=4))

    run("unbroken", 5)
    run("lr[0.1]", 2)
    run("lr[0.1]", 5)
    jobs.assert_same_state(tmp_path / "unbroken", tmp_path / "lr[0.1]")
    saved = jobs.saved(tmp_path / "unbroken")
    assert saved.variables["batch_normalization/moving_mean"].any()
    assert not np.array_equal(saved.averages["dense/kernel"], saved.variables["dense/kernel"])


def test_each_engine_resumes_the_others_run(tmp_path):
    rate = piecewise_linear([0, 10], [0.1, 0.0])
    jobs.train(linear(rate), tmp_path, 2)
    train(linear(rate), tmp_path, 4)
    jobs.train(linear(rate), tmp_path, 6)
    expected = by_hand(6, lambda step: 0.1 - 0.01 * step)[6]
    np.testing.assert_allclose(kernel(tmp_path), expected, atol=1e-6)


@pytest.mark.parametrize(
    "create",
    [lambda: keras.optimizers.SGD(0.1), lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0)],
)
def test_other_families_of_optimizer_train(create, tmp_path):
    train(linear(create_optimizer_fn=create), tmp_path, 3)
    np.testing.assert_allclose(kernel(tmp_path), by_hand(3)[3], atol=1e-6)


def test_exporters_evaluation_and_predictions_agree_on_averaged_weights(tmp_path):
    def create():
        return Reach(preprocessor_cls=NormalizingPreprocessor, use_avg_model_params=True)

    gin.bind_parameter("default_create_optimizer_fn.learning_rate", 0.1)
    hooks = [training.TD3Hooks(tmp_path / "now", tmp_path / "lagged")]
    options = {"evaluation": Rows(), "create_exporters_fn": training.create_default_exporters}
    result = train(create(), tmp_path, 3, hooks=hooks, **options)
    assert t2r.load_predictor(tmp_path / "lagged").global_step == 0
    assert len(list_versions(tmp_path / "now")) == 2
    served = t2r.load_predictor(tmp_path / "export/best").predict({"state": STATES})
    rows = training.predict_from_model(create(), Rows(), tmp_path, engine="estimator")
    found = [row["inference_output"] for row in rows if tf.executing_eagerly()]
    np.testing.assert_allclose(found, served["inference_output"], atol=1e-5)
    for engine in ("default", "estimator"):
        again = t2r.train_eval_model(create(), None, Rows(), 3, tmp_path, engine=engine)
        assert again.metrics["eval"] == pytest.approx(result.metrics["eval"], rel=1e-5)


def test_a_warm_start_and_a_hooks_stop(tmp_path):
    jobs.train(linear(), tmp_path / "source", 2)
    gin.bind_parameter("default_init_from_checkpoint_fn.checkpoint", str(tmp_path / "source"))
    model = linear(init_from_checkpoint_fn=default_init_from_checkpoint_fn)
    hooks = [tf.compat.v1.train.StopAtStepHook(last_step=2)]
    assert train(model, tmp_path / "run", 9, hooks=hooks).step == 2
    np.testing.assert_array_equal(
        kernel(tmp_path / "run/model.ckpt-0"), kernel(tmp_path / "source")
    )


def test_ctrl_c_saves_first(tmp_path):
    events = Events(1, at={3: lambda run: signal.raise_signal(signal.SIGINT)})
    with pytest.raises(KeyboardInterrupt):
        train(linear(), tmp_path, 99, hooks=[events])
    np.testing.assert_allclose(kernel(tmp_path), by_hand(3)[3], atol=1e-6)


def test_a_batch_with_nan_is_named_and_the_steps_before_it_are_kept(tmp_path):
    states = STATES.copy()
    states[9, 0] = np.nan
    with pytest.raises(NonFiniteError, match=r"at step 3, .* NaN or infinity in state:"):
        train(linear(), tmp_path, 9, Rows(states))
    np.testing.assert_allclose(kernel(tmp_path), by_hand(2)[2], atol=1e-6)


def test_a_bad_record_is_named(tmp_path):
    specs = {"state": t2r.ExtendedTensorSpec((4,), tf.float32, "joints")}
    with t2r.RecordWriter(tmp_path / "wide.tfrecord", specs) as writer:
        writer.write({"state": np.zeros(4, np.float32)})
    data = t2r.DefaultRecordInputGenerator(str(tmp_path / "wide.tfrecord"), batch_size=1)
    with pytest.raises(DataError, match=r"wide\.tfrecord, record 0"):
        train(linear(), tmp_path / "run", 2, data)


def test_data_that_ends_is_an_error(tmp_path):
    class Short(Rows):
        def create_dataset(self, mode, params=None):
            return super().create_dataset(mode, params).take(2)

    with pytest.raises(DataError, match="ran out of batches after step 2 of 5"):
        train(linear(), tmp_path, 5, Short())
    assert jobs.saved(tmp_path).step == 2


def test_layers_kept_in_attributes_work_unless_made_too_early(tmp_path):
    class Held(Reach):
        def create_network(self):
            inputs = keras.Input([3])
            self.tower = keras.Model(inputs, keras.layers.Dense(2)(2 * inputs))

        def inference_network_fn(self, features, *args):
            return {"inference_output": self.tower(features.state)}

    model = Held()
    train(model, tmp_path / "held", 1)
    assert model.predict_fn({"state": STATES})["inference_output"].numpy().shape == (22, 2)
    early = keras.Sequential([keras.layers.Dense(2)])
    with pytest.raises(ConfigError, match="made outside create_network"):
        train(Reach(lambda: early), tmp_path / "early", 1)


def test_a_step_that_xla_cannot_compile_runs_without(tmp_path):
    class Compressing(Reach):
        def model_train_fn(self, features, labels, *args):
            scale = tf.image.adjust_jpeg_quality(tf.ones([8, 8, 1]) + features.state[0, 0] ** 2, 90)
            return super().model_train_fn(features, labels, *args) * tf.reduce_mean(scale)

    assert train(linear(cls=Compressing), tmp_path, 2, jit_compile=None).step == 2
    with pytest.raises(ConfigError, match="XLA cannot compile"):
        train(linear(cls=Compressing), tmp_path, 3, jit_compile=True)


def test_what_this_engine_cannot_do_is_refused(tmp_path):
    with pytest.raises(ConfigError, match='engine="default" for those'):
        train(linear(), tmp_path, 1, strategy="mirrored")
    with pytest.raises(ConfigError, match="Leave it out of the RunConfig"):
        train(linear(), tmp_path, 1, run_config=tf.estimator.RunConfig(str(tmp_path / "other")))
    with pytest.raises(ConfigError, match="SessionRunHook, found 3"):
        train(linear(), tmp_path, 1, hooks=[3])
