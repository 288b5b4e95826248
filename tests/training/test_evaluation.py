import json

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.checkpoints import save_model
from tensor2robot.data import MultiEvalRecordInputGenerator
from tensor2robot.errors import CheckpointError, DataError
from tensor2robot.models import Mean
from tensor2robot.training import train_eval_model
from tests.support.jobs import ACTIONS, STATES, Events, Rows, by_hand, linear, loss_of, train
from tests.support.toys import Reach


class Measured(Reach):
    def model_eval_fn(self, features, labels, *args):
        x = features.state[:, 0]
        positive = tf.cast(x > 0, tf.float32)
        return {"positive_mean": Mean(tf.reduce_sum(x * positive), tf.reduce_sum(positive))}


def save(model_dir, step):
    model = linear()
    model.trainable_variables[0].assign(by_hand(step)[-1].astype(np.float32))
    return save_model(model, model_dir, step)


def evaluate(model_dir, data=None, **options):
    return train_eval_model(linear(), None, data or Rows(), model_dir=model_dir, **options)


def test_each_named_set_gets_one_exact_pass_and_a_record(tmp_path):
    sets = {"all": Rows(batch_size=5), "few": Rows(STATES[:3], ACTIONS[:3])}
    metrics = train(linear(cls=Measured), tmp_path, 3, evaluation=sets).metrics

    weights, x = by_hand(3)[-1], STATES[:, 0]
    expected = {"loss": loss_of(weights), "positive_mean": x[x > 0].mean()}
    assert metrics["all"] == pytest.approx(expected, rel=1e-5)
    assert metrics["few"]["loss"] == pytest.approx(loss_of(weights, STATES[:3], ACTIONS[:3]), 1e-5)
    record = json.loads((tmp_path / "eval_few/metrics-3.json").read_text())
    assert record == {"format_version": 1, "step": 3, "metrics": metrics["few"]}
    assert list((tmp_path / "eval_all").glob("events.*"))


def test_a_multi_eval_generator_gives_its_sets_their_names(tmp_path, test_data):
    save(tmp_path, 0)
    sets = MultiEvalRecordInputGenerator(dict.fromkeys("ab", str(test_data / "reach.tfrecord")))
    assert list(evaluate(tmp_path, sets, use_continuous_eval=False).metrics) == ["a", "b"]


def test_eval_steps_bounds_the_pass(tmp_path):
    save(tmp_path, 2)
    loss = evaluate(tmp_path, use_continuous_eval=False, eval_steps=2).metrics["eval"]["loss"]
    assert loss == pytest.approx(loss_of(by_hand(2)[-1], STATES[:8], ACTIONS[:8]), 1e-5)


def test_a_separate_job_follows_checkpoints_to_the_last_step(tmp_path):
    class Trainer(Events):
        def after_evaluation(self, run, checkpoint, metrics):
            super().after_evaluation(run, checkpoint, metrics)
            save(tmp_path, checkpoint.step + 2)

    save(tmp_path, 1)
    events = Trainer()
    evaluate(tmp_path, max_train_steps=5, eval_hook_builders=[events])
    losses = {step: metrics["eval"]["loss"] for step, metrics in events.evaluations.items()}
    assert losses == pytest.approx({step: loss_of(by_hand(step)[-1]) for step in (1, 3, 5)}, 1e-5)


def test_tf_config_makes_an_evaluator_of_the_same_job(tmp_path, monkeypatch):
    save(tmp_path, 2)
    monkeypatch.setenv("TF_CONFIG", json.dumps({"task": {"type": "evaluator", "index": 0}}))
    result = train(linear(), tmp_path, 100, evaluation=Rows(), eval_timeout_secs=0)
    assert result.step == 2 and "loss" in result.metrics["eval"]


def test_a_follower_waits_past_a_damaged_checkpoint_and_then_gives_up(tmp_path, caplog):
    save(tmp_path, 1)
    (tmp_path / "model.ckpt-1.index").write_bytes(b"damaged")
    with pytest.raises(CheckpointError, match="no usable checkpoint came in 0 s"):
        evaluate(tmp_path, eval_timeout_secs=0)
    assert "model.ckpt-1.index is damaged" in caplog.text


def test_an_empty_set_is_an_error_and_not_a_score(tmp_path):
    save(tmp_path, 1)
    with pytest.raises(DataError, match="'eval' \\(Rows\\) is empty"):
        evaluate(tmp_path, Rows(STATES[:0], ACTIONS[:0]), use_continuous_eval=False)


@pytest.mark.both_engines
@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_masked_loss_does_not_depend_on_the_batch_size(tmp_path, engine, batch_size):
    with t2r.EpisodeWriter(tmp_path / "data") as writer:
        writer.start_episode("reach")
        for action in (1.0, 2.0, 9.0):
            writer.add_step({"x": np.zeros(1), "y": np.array([action])})
        writer.end_episode()
    labels = {"y": {"shape": [4, 1]}, "chunk_mask": {"shape": [4]}}
    window = t2r.EpisodeWindow(chunk=4)
    model = t2r.GeneralRegressionModel({"x": {"shape": [1]}}, labels, [], episode_window=window)
    data = t2r.DefaultRecordInputGenerator(tmp_path / "data", batch_size=batch_size)
    result = train(model, tmp_path / "run", 0, data, evaluation=data, engine=engine)
    # It predicts 0, and the chunks hold 1 once, 2 twice and 9 three times.
    assert result.metrics["eval"]["loss"] == pytest.approx((1 + 2 * 4 + 3 * 81) / 6)
