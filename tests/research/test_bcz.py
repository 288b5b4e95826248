import mujoco
import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.checkpoints import default_init_from_checkpoint_fn
from tensor2robot.errors import ConfigError
from tensor2robot.layers import SentenceEncoder
from tensor2robot.research import bcz
from tensor2robot.research.bcz.environment import list_tasks
from tensor2robot.research.bcz.model import Component
from tensor2robot.research.bcz.network import MultiHeadMLP
from tensor2robot.testing.conformance import RandomBatches
from tests.support import small


def test_residuals_are_added_and_quaternions_composed():
    parts = [("xyz", 3, True), ("quaternion", 4, True), ("target_close", 1)]
    model = small.bc_z(action_components=parts)
    features, _ = small.batch(model, "infer")
    found = {key: value.numpy()[0, 1] for key, value in model.predict_fn(features).items()}
    turn = found["quaternion_residual"] / np.linalg.norm(found["quaternion_residual"])
    composed = np.zeros(4)
    pair = (np.roll(q, 1).astype(float) for q in (turn, features.present.quaternion[0]))
    mujoco.mju_mulQuat(composed, *pair)
    expected = [
        *found["xyz_residual"] + features.present.xyz[0].numpy(),
        *np.roll(composed, -1),
        *1 / (1 + np.exp(-found["target_close"])),
    ]
    np.testing.assert_allclose(found["action_trajectory"], expected, atol=1e-5)


def test_the_loss_is_weighted_and_stops_at_the_stop_token():
    parts = [("xyz", 3, False, 7.0), ("target_close", 1)]
    model = small.bc_z(action_components=parts, mask_stop_token=True, huber_delta=0.5)
    features, labels = small.batch(model)
    labels["future/stop_token"] = tf.constant([[[0.0], [1.0]]] * 2)
    outputs = model.inference_network_fn(features, labels, "eval")
    _, losses = model.model_train_fn(features, labels, outputs, "eval")
    error = np.abs(outputs["xyz"] - labels.future.xyz)[:, 0]
    huber = np.where(error < 0.5, error**2 / 2, 0.5 * error - 0.125)
    y, p = labels.future.target_close[:, 0], outputs["action/target_close"][:, 0]
    np.testing.assert_allclose(losses["xyz_loss"], 7 * huber.mean(), 1e-5)
    log_loss = -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))
    np.testing.assert_allclose(losses["target_close_loss"], log_loss, 1e-5)


def test_a_quaternion_and_its_negative_are_one_rotation():
    turn = tf.constant([[0.6, 0.0, 0.0, 0.8]])
    np.testing.assert_allclose(
        Component("quaternion", 4).losses(-2 * turn, turn, "mse", 1), 0, atol=1e-9
    )


def test_later_waypoints_do_not_train_the_features():
    features = tf.ones([1, 4])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(features)
        [waypoints] = MultiHeadMLP([2], num_waypoints=3)(features)
        first, later = waypoints[:, 0], waypoints[:, 1:]
    assert np.any(tape.gradient(first, features)) and not np.any(tape.gradient(later, features))


def test_a_task_id_out_of_range_is_not_read_as_no_task():
    model = small.bc_z()
    features, _ = small.batch(model, "infer")
    features.subtask_id = tf.constant([[20], [21]], tf.int64)
    found = model.predict_fn(features)["inference_output"]
    assert np.isfinite(found).all(1).tolist() == [True, False]


def test_a_warm_start_brings_the_resnet_with_its_batch_statistics(tmp_path):
    source = small.bc_z()
    t2r.train_eval_model(source, RandomBatches(), None, 2, tmp_path, model_summaries=False)
    model = small.bc_z(cond_modality=bcz.ConditionMode.LANGUAGE_EMBEDDING)
    skipped = default_init_from_checkpoint_fn(model, tmp_path, allow_partial_restore=True)
    assert skipped and all("/film/" in path for path in skipped)
    means = [m.named_variables["torso/resnet/norm/moving_mean"].numpy() for m in (source, model)]
    assert means[0].any() and (means[0] == means[1]).all()


def test_a_mistyped_record_key_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'present/xyz'"):
        small.bc_z(record_keys={"present/xzy": "position"})


def test_training_sees_every_skill_and_colour_of_the_held_out_tasks():
    skills, colors = zip(*list_tasks("train"), strict=True)
    assert all(task.skill in skills and task.color in colors for task in list_tasks("test"))


@pytest.mark.slow
def test_it_learns_bridge_data_from_gin_alone(samples, tmp_path):
    data = str(samples / "bridge_dataset")
    bindings = [
        f"DefaultRecordInputGenerator.file_patterns = {data!r}",
        f"train_eval_model.model_dir = {str(tmp_path)!r}",
        "train_eval_model.max_train_steps = 60",
        "train_eval_model.seed = 0",
        "ResNet.num_filters = 8",
        "default_create_optimizer_fn.learning_rate = 3e-3",
    ]
    config = "tensor2robot/research/bcz/configs/bridge.gin"
    assert run(["train", "--gin_configs", config, "--gin_bindings", *bindings]) == 0
    assert run(["export", "--model_dir", str(tmp_path), "--out", str(tmp_path / "export")]) == 0
    model, predictor = bcz.BCZModel(), t2r.load_predictor(tmp_path / "export")
    generator = t2r.DefaultRecordInputGenerator(data, batch_size=250)
    generator.set_specification_from_model(model, "eval")
    features, labels = next(generator.create_dataset("eval").as_numpy_iterator())
    actions = labels["future/action"]
    error = np.mean(np.square(predictor.predict(features)["action_trajectory"] - actions))
    assert error < actions.var(0).mean()


def test_a_folder_without_an_encoder_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"tokenizer\.json"):
        SentenceEncoder(tmp_path)


@pytest.mark.slow
def test_the_real_encoder_puts_a_paraphrase_nearest():
    try:
        encode = SentenceEncoder()
    except ConfigError as error:
        pytest.skip(str(error))
    first, *others = encode(["pick up the red toy", "lift the red toy", "the train is late"])
    assert first.shape == (384,) and first @ first == pytest.approx(1)
    assert first @ others[0] > 0.7 and first @ others[1] < 0.3
