"""The parts for people who write their own Estimator code."""

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.checkpoints import list_checkpoints
from tensor2robot.data import encode_example
from tensor2robot.errors import ConfigError, MissingExtraError
from tensor2robot.meta_learning import MAMLModel
from tensor2robot.models import TPUT2RModelWrapper
from tensor2robot.preprocessors import NormalizingPreprocessor
from tensor2robot.training import estimator as t2r_estimator
from tests.support import jobs
from tests.support.jobs import STATES, Rows, by_hand, kernel, linear, loss_of
from tests.support.toys import Reach, normalized_mlp
from tests.training.estimator.helpers import summaries, train


@pytest.mark.skipif(hasattr(tf, "estimator"), reason="this TensorFlow has Estimator")
def test_a_newer_tensorflow_gives_the_reason_and_the_command(tmp_path):
    for ask in (
        lambda: train(Reach(), tmp_path, 1),
        lambda: t2r_estimator.create_estimator(Reach()),
    ):
        with pytest.raises(MissingExtraError, match=r'removed in 2\.16.*install "\.\[estimator\]"'):
            ask()


@pytest.mark.estimator
def test_train_and_evaluate_with_the_estimators_own_saver(tmp_path):
    model = linear()
    config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=2, save_summary_steps=1)
    estimator = tf.estimator.Estimator(t2r_estimator.create_model_fn(model), config=config)
    input_fn = t2r_estimator.create_input_fn(model, Rows())
    estimator.train(input_fn, steps=2)
    metrics, _ = tf.estimator.train_and_evaluate(
        estimator, tf.estimator.TrainSpec(input_fn, 3), tf.estimator.EvalSpec(input_fn, None)
    )
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [0, 2, 3]
    assert metrics["average_loss"] == pytest.approx(loss_of(by_hand(3)[3]))
    assert t2r.restore_model(model, tmp_path) == 3
    np.testing.assert_allclose(model.named_variables["dense/kernel"], by_hand(3)[3], atol=1e-6)


@pytest.mark.estimator
def test_both_receivers_serve_what_predict_gives(tmp_path):
    model = Reach(preprocessor_cls=NormalizingPreprocessor)
    input_fn = t2r_estimator.create_input_fn(model, Rows())
    estimator = t2r_estimator.create_estimator(model, tmp_path).train(input_fn, steps=1)
    expected = [row["inference_output"] for row in estimator.predict(input_fn)]

    model = Reach(preprocessor_cls=NormalizingPreprocessor)
    estimator = t2r_estimator.create_estimator(model, tmp_path)
    specs = model.get_feature_specification("infer")
    records = [encode_example(specs, {"state": row}).SerializeToString() for row in STATES]
    for create, key, value in [
        (t2r_estimator.create_serving_input_receiver_numpy_fn, "state", STATES),
        (
            t2r_estimator.create_serving_input_receiver_tf_example_fn,
            "input_example_tensor",
            records,
        ),
    ]:
        loaded = tf.saved_model.load(
            estimator.export_saved_model(str(tmp_path / key), create(model))
        )
        served = loaded.signatures["serving_default"](**{key: tf.constant(value)})
        np.testing.assert_allclose(served["inference_output"], expected, atol=1e-5)


class Watched(Reach):
    def model_train_fn(self, features, labels, inference_outputs, *args):
        loss = super().model_train_fn(features, labels, inference_outputs, *args)
        assert features.state.dtype == tf.float32
        return loss, {"examples": tf.cast(tf.shape(features.state)[0], tf.float32)}


@pytest.mark.estimator
def test_tpu_estimator_takes_its_batch_size_and_writes_through_a_host_call(tmp_path):
    model, seen = TPUT2RModelWrapper(Watched()), []
    config = tf.compat.v1.estimator.tpu.RunConfig(save_summary_steps=2)
    estimator = t2r_estimator.create_tpu_estimator(model, tmp_path, config, 6, use_tpu=False)
    input_fn = t2r_estimator.create_input_fn(model, t2r.DefaultRandomInputGenerator(batch_size=99))

    def watched_input_fn(mode, params, config):
        seen.append(input_fn(mode, params, config))
        return seen[-1]

    estimator.train(watched_input_fn, max_steps=4)
    assert isinstance(estimator, tf.compat.v1.estimator.tpu.TPUEstimator)
    assert seen[0].element_spec[0]["state"] == tf.TensorSpec([6, 3], tf.bfloat16)
    assert summaries(tmp_path)["examples"] == {2: 6, 4: 6}
    assert np.isfinite(estimator.evaluate(input_fn, steps=1)["average_loss"])


@pytest.mark.estimator
def test_the_trainer_takes_a_tpu_config_from_gin(tmp_path):
    t2r.parse_gin_config(
        bindings=[
            "import tensor2robot.training.estimator",
            "train_eval_model.run_config = @tf.estimator.tpu.RunConfig()",
            "tf.estimator.tpu.RunConfig.save_summary_steps = 3",
        ]
    )
    result = train(linear(cls=Watched), tmp_path, 3, evaluation=Rows(), model_summaries=True)
    np.testing.assert_allclose(kernel(tmp_path), by_hand(3)[3], atol=1e-6)
    assert result.metrics["eval"]["loss"] == pytest.approx(loss_of(by_hand(3)[3]))
    assert summaries(tmp_path)["examples"] == {3: 4}


@pytest.mark.estimator
def test_a_tpu_refuses_shapes_that_vary(tmp_path):
    class Uneven(Rows):
        def create_dataset(self, mode, params=None):
            return super().create_dataset("eval").repeat()

    with pytest.raises(ConfigError, match=r"fixed shape, but 'state' is bfloat16\(None, 3\)"):
        train(TPUT2RModelWrapper(linear()), tmp_path, 1, Uneven())


@pytest.mark.estimator
def test_maml_trains_in_bfloat16_on_a_tpu_estimator(tmp_path):
    model = TPUT2RModelWrapper(MAMLModel(Reach(normalized_mlp)), train_in_bfloat16=True)
    train(model, tmp_path, 2, t2r.DefaultRandomInputGenerator(batch_size=2), jit_compile=True)
    assert model.named_layers["dense"].compute_dtype == "bfloat16"
    assert not np.array_equal(kernel(tmp_path), kernel(tmp_path / "model.ckpt-0"))
    bare = MAMLModel(Reach(normalized_mlp))
    assert t2r.restore_model(bare, tmp_path) == 2


@pytest.mark.estimator
def test_the_whole_maml_step_compiles_under_xla(tmp_path):
    """As on a TPU, the model_fn's step is one XLA computation, with the optimizer in it."""
    data, results = t2r.DefaultRandomInputGenerator(batch_size=2), {}

    def compiled(model_fn):
        def wrapped(features, labels, mode, params, config):
            specs = []

            def step():
                specs.append(model_fn(features, labels, mode, params, config))
                with tf.control_dependencies([specs[0].train_op]):
                    return tf.identity(specs[0].loss)

            (loss,) = tf.xla.experimental.compile(step)
            tpu = tf.compat.v1.estimator.tpu
            return tpu.TPUEstimatorSpec(
                mode, loss=loss, train_op=loss.op, scaffold_fn=specs[0].scaffold_fn
            )

        return wrapped

    model = TPUT2RModelWrapper(
        MAMLModel(jobs.linear(), create_optimizer_fn=jobs.linear().create_optimizer_fn)
    )
    for name, wrap in (("plain", lambda model_fn: model_fn), ("xla", compiled)):
        tpu = tf.compat.v1.estimator.tpu
        config = tpu.RunConfig(model_dir=str(tmp_path / name), save_summary_steps=0)
        model_fn = wrap(t2r_estimator.create_model_fn(model))
        estimator = tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=2)
        estimator.train(t2r_estimator.create_input_fn(model, data), steps=2)
        results[name] = kernel(tmp_path / name)
    assert "_xla_compile_id" in (tmp_path / "xla/graph.pbtxt").read_text()
    assert results["plain"].any()
    np.testing.assert_allclose(results["xla"], results["plain"], atol=1e-6)
