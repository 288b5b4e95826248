import collections
import itertools
import logging
import os
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.checkpoints import list_checkpoints
from tensor2robot.data import GeneratorInputGenerator
from tensor2robot.errors import ConfigError, DataError, MissingExtraError, NonFiniteError
from tensor2robot.models.optimizers import piecewise_linear
from tensor2robot.training import LatestExporter, predict_from_model, train_eval_model
from tests.support.jobs import (
    ACTIONS,
    STATES,
    Events,
    Rows,
    by_hand,
    kernel,
    linear,
    loss_of,
    saved,
    train,
)
from tests.support.toys import Reach, normalized_mlp

both_loops = pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])


@pytest.mark.both_engines
@both_loops
def test_steps_with_clipping_a_schedule_and_averages_match_numpy(tmp_path, jit_compile):
    model = linear(piecewise_linear([0, 20], [0.2, 0.1]), clip=1.5, use_avg_model_params=True)
    result = train(model, tmp_path, 20, jit_compile=jit_compile, evaluation=Rows())

    weights = by_hand(20, rate=lambda step: 0.2 - 0.005 * step, clip=1.5)
    average = weights[0]
    for step, value in enumerate(weights[1:]):
        average = average + (1 - (1 + step) / (10 + step)) * (value - average)
    np.testing.assert_allclose(kernel(tmp_path), weights[-1], atol=1e-5)
    np.testing.assert_allclose(model.trainable_variables[0].numpy(), weights[-1], atol=1e-5)
    np.testing.assert_allclose(saved(tmp_path).averages["dense/kernel"], average, atol=1e-5)
    assert result.metrics["eval"]["loss"] == pytest.approx(loss_of(average), rel=1e-4)


@both_loops
def test_calls_hold_many_steps_yet_end_where_something_is_due(tmp_path, jit_compile):
    traces = collections.Counter()

    class Counted(Reach):
        def compute_gradients(self, features, labels):
            traces["gradients"] += 1
            return super().compute_gradients(features, labels)

        def compute_metrics(self, features, labels):
            traces["metrics"] += 1
            return super().compute_metrics(features, labels)

    events = Events(every_steps=77)
    options = {"save_checkpoints_steps": 70, "eval_every_steps": 130, "keep_checkpoint_max": 2}
    model = linear(cls=Counted)
    train(
        model, tmp_path, 300, hooks=[events], evaluation=Rows(), jit_compile=jit_compile, **options
    )

    assert events.checkpoints == [0, 70, 130, 140, 210, 260, 280, 300]
    assert list(events.evaluations) == [130, 260, 300]
    assert {77, 154, 231} < set(events.steps) and len(events.steps) < 150
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [280, 300]
    assert tf.train.latest_checkpoint(tmp_path) == str(tmp_path / "model.ckpt-300")
    assert traces == {"gradients": 1, "metrics": 1}


@both_loops
def test_a_nan_in_the_data_is_named_and_the_steps_before_it_are_kept(tmp_path, jit_compile):
    actions = ACTIONS.copy()
    actions[17, 0] = np.nan
    model = linear(use_avg_model_params=True)
    with pytest.raises(NonFiniteError, match=r"loss is nan at step 5,.* NaN or infinity in action"):
        train(model, tmp_path, 50, Rows(STATES, actions), jit_compile=jit_compile, steps_per_call=9)
    np.testing.assert_allclose(model.trainable_variables[0].numpy(), by_hand(4)[-1], atol=1e-6)
    last = saved(tmp_path)
    assert last.step == last.optimizer["SGD/0"] == 4
    assert np.isfinite(last.averages["dense/kernel"]).all()


def test_a_diverging_run_leaves_only_the_checkpoints_from_before(tmp_path):
    with pytest.raises(NonFiniteError, match=r"inf at step \d+,.*learning rate.*model.ckpt-0"):
        train(linear(rate=1e4), tmp_path, 50)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [0]


@both_loops
def test_a_finite_loss_whose_gradient_is_not_changes_nothing(tmp_path, jit_compile):
    class Kinked(Reach):
        def model_train_fn(self, features, labels, inference_outputs, *args):
            return tf.sqrt(tf.reduce_sum(inference_outputs["inference_output"] ** 2))

    model = linear(cls=Kinked)
    with pytest.raises(NonFiniteError, match=r"A gradient .* at step 1,"):
        train(model, tmp_path, 5, jit_compile=jit_compile)
    assert not model.trainable_variables[0].numpy().any()


def test_weights_that_an_update_overflows_are_not_saved(tmp_path):
    with pytest.raises(NonFiniteError, match="dense/kernel is not finite at step 1"):
        train(linear(rate=3e38), tmp_path, 1, Rows(100 * STATES, ACTIONS))
    assert saved(tmp_path).step == 0


@both_loops
def test_data_that_ends_is_reported_and_every_batch_is_used(tmp_path, jit_compile):
    class Few(Rows):
        def create_dataset(self, mode, params=None):
            return super().create_dataset(mode, params).take(7)

    with pytest.raises(DataError, match="Few ran out of batches after step 7 of 50"):
        train(linear(), tmp_path, 50, Few(), jit_compile=jit_compile)
    np.testing.assert_allclose(kernel(tmp_path), by_hand(7)[-1], atol=1e-5)


class Unlabelled(Reach):
    def get_feature_specification(self, mode):
        spec = t2r.ExtendedTensorSpec
        return {"path": spec(3, tf.float32, is_sequence=True), "note": spec((), tf.string)}

    def get_label_specification(self, mode):
        return {}

    def inference_network_fn(self, features, *args):
        return {"inference_output": self.network(tf.reduce_sum(features["path"], 1))}

    def model_train_fn(self, features, labels, inference_outputs, *args):
        return tf.reduce_mean((inference_outputs["inference_output"] - 1) ** 2)


@pytest.mark.both_engines
def test_batches_may_hold_strings_and_changing_lengths_and_no_labels(tmp_path):
    def paths():
        return ({"path": np.full((n, 3), 1 / n), "note": b"hi"} for n in range(1, 8))

    data = GeneratorInputGenerator(paths, batch_size=2)
    options = {"jit_compile": None, "model_summaries": True, "evaluation": data}
    result = train(linear(cls=Unlabelled), tmp_path, 10, data, **options)
    assert result.metrics["eval"]["loss"] == pytest.approx(0.7**20, rel=1e-2)


@both_loops
def test_the_input_pipeline_is_shut_down_when_a_run_fails(tmp_path, jit_compile):
    # A prefetching thread that outlives the run keeps the process from exiting.
    class Watched(Rows):
        def create_dataset(self, mode, params=None):
            def numbers():
                yield from itertools.count()

            def watched():
                source = numbers()
                sources.append(weakref.ref(source))
                return source

            counter = tf.data.Dataset.from_generator(watched, tf.int64)
            both = tf.data.Dataset.zip((super().create_dataset(mode, params), counter))
            return both.map(lambda batch, _: batch)

    sources, fails = [], Events(at={1: lambda run: 1 / 0})
    with pytest.raises(ZeroDivisionError) as kept_with_its_frames:
        train(linear(), tmp_path, 10**6, Watched(), [fails], jit_compile=jit_compile)
    assert {source() for source in sources} == {None}, kept_with_its_frames


class Uncompilable(Reach):
    def prefers_xla(self, features):
        return True, "it looks dense"

    def model_train_fn(self, *args):
        return super().model_train_fn(*args) * tf.strings.to_number(tf.as_string(self.one))

    def create_network(self):
        self.one = tf.Variable(1.0, trainable=False)
        return super().create_network()


def test_a_choice_of_xla_that_fails_falls_back_and_loses_no_batch(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tensor2robot"):
        train(linear(cls=Uncompilable), tmp_path, 6, jit_compile=None)
    assert "with XLA: it looks dense" in caplog.text and "so it runs without" in caplog.text
    np.testing.assert_allclose(kernel(tmp_path), by_hand(6)[-1], atol=1e-5)


def test_xla_that_was_asked_for_does_not_fall_back(tmp_path):
    with pytest.raises(ConfigError, match=r"(?s)XLA cannot compile.*jit_compile = False"):
        train(linear(cls=Uncompilable), tmp_path, 6, jit_compile=True)


def test_mixed_precision_computes_in_bfloat16_on_float32_weights(tmp_path):
    model = linear()
    train(model, tmp_path, 20, mixed_precision="mixed_bfloat16")
    assert model.named_layers["dense"].compute_dtype == "bfloat16"
    assert kernel(tmp_path).dtype == np.float32
    assert 1e-5 < np.abs(kernel(tmp_path) - by_hand(20)[-1]).max() < 0.05
    assert keras.mixed_precision.global_policy().name == "float32"


def test_mixed_precision_is_refused_for_a_model_built_without_it(tmp_path):
    model = linear()
    model.build()
    with pytest.raises(ConfigError, match="reached no layer"):
        train(model, tmp_path, 1, mixed_precision="mixed_bfloat16")


def test_tensorboard_gets_the_loss_and_the_models_summaries_at_the_steps_asked(tmp_path, capsys):
    class Chatty(Reach):
        def model_train_fn(self, *args):
            return super().model_train_fn(*args), {"seven": tf.constant(7.0)}

        def add_summaries(self, features, *args):
            tf.summary.scalar("largest", tf.reduce_max(features.state))

    options = {"model_summaries": True, "save_summary_steps": 2, "progress_bar": True}
    train(linear(cls=Chatty), tmp_path, 5, **options)

    tags = collections.defaultdict(dict)
    for record in tf.data.TFRecordDataset([str(p) for p in tmp_path.glob("events.*")]):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            tags[value.tag][event.step] = float(tf.make_ndarray(value.tensor))
    assert tags["seven"] == {2: 7, 4: 7, 5: 7}
    assert tags["largest"][2] == STATES[4:8].max()
    assert tags["loss"][5] == pytest.approx(loss_of(by_hand(4)[-1], STATES[16:20], ACTIONS[16:20]))
    assert tags["learning_rate"][4] == pytest.approx(0.1)
    assert "5/5" in capsys.readouterr().err


def test_batch_norm_averages_move_and_predictions_use_them(tmp_path):
    trained = Reach(normalized_mlp)
    train(trained, tmp_path, 3)
    assert saved(tmp_path).variables["batch_normalization/moving_mean"].any()

    rows = list(predict_from_model(Reach(normalized_mlp), Rows(), tmp_path))
    expected = trained.predict_fn({"state": STATES})["inference_output"]
    np.testing.assert_allclose([row["inference_output"] for row in rows], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t2r_model": Reach}, r"t2r_model: expected a model.*@MyModel\(\)"),
        ({"input_generator_train": None}, "has no data"),
        ({"input_generator_train": Rows}, "expected an input generator"),
        ({"input_generator_eval": {"a/b": Rows()}}, "folder's name"),
        ({"max_train_steps": -1}, "max_train_steps: expected a whole number of 0 or more"),
        ({"save_checkpoints_steps": 0.5}, "save_checkpoints_steps"),
        ({"eval_throttle_secs": "10"}, "seconds"),
        ({"engine": "estimater"}, "Did you mean 'estimator'"),
        ({"strategy": "mirored"}, "Did you mean 'mirrored'"),
        ({"strategy": "multi_worker"}, "TF_CONFIG: expected a task"),
        ({"mixed_precision": "mixed_float16"}, "mixed_bfloat16"),
        ({"run_config": object()}, "run_config is for"),
        ({"model_dir": __file__}, "a folder and not a file"),
        ({"model_dir": "a\0b"}, "Expected a path"),
        ({"create_exporters_fn": LatestExporter}, "expected a function of the model"),
        ({"create_exporters_fn": lambda: []}, "expected a function of the model"),
        ({"t2r_model": Reach(init_from_checkpoint_fn="runs/a")}, "set that function's checkpoint"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, arguments, message):
    good = {"t2r_model": Reach(), "input_generator_train": Rows(), "model_dir": tmp_path / "run"}
    with pytest.raises(ConfigError, match=message):
        train_eval_model(**good | arguments)
    assert not os.listdir(tmp_path)


def test_a_tf_config_that_is_not_json_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{cluster: 1}")
    with pytest.raises(ConfigError, match="TF_CONFIG: expected JSON"):
        train(linear(), tmp_path, 1)


@pytest.mark.skipif(tf.__version__.startswith("2.15."), reason="this TensorFlow has Estimator")
def test_asking_for_estimator_gives_the_reason_and_the_install_command(tmp_path):
    with pytest.raises(MissingExtraError, match=r'removed in 2.16.*pip install ".\[estimator\]"'):
        train(linear(), tmp_path, 1, engine="estimator")


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_tf1_style_model_sees_the_global_step(tmp_path, jit_compile):
    class Counting(Reach):
        def model_train_fn(self, *args):
            step = tf.compat.v1.train.get_or_create_global_step()
            return 0 * super().model_train_fn(*args) + tf.cast(step, tf.float32)

    losses = []
    hook = Events(every_steps=1)
    hook.after_steps = lambda run, step, loss: losses.append(loss)
    train(Counting(), tmp_path, 3, hooks=[hook], jit_compile=jit_compile)
    assert losses == [0, 1, 2]
