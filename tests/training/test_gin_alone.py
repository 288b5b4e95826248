"""Policies for other people's data, with no Python written."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tensor2robot as t2r
from tensor2robot.bin.t2r import run


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


DOOR = """
GeneralRegressionModel.feature_spec = {'observation': {'shape': [39]}}
GeneralRegressionModel.label_spec = {'action': {'shape': [28]}}
GeneralRegressionModel.hidden_sizes = [256, 256]
GeneralRegressionModel.preprocessor_cls = @NormalizingPreprocessor
default_create_optimizer_fn.learning_rate = 1e-3

DefaultRecordInputGenerator.file_patterns = 'd4rl_door'
train_eval_model.t2r_model = @GeneralRegressionModel()
train_eval_model.input_generator_train = @DefaultRecordInputGenerator()
train_eval_model.max_train_steps = 1000
train_eval_model.model_dir = 'runs/door'
"""


def test_gin_alone_beats_the_mean_on_held_out_door_demonstrations(samples):
    source = samples / "d4rl_door" / "door-human-v0_0.tfrecord"
    records = list(tf.data.TFRecordDataset(str(source)).as_numpy_iterator())
    Path("d4rl_door").mkdir()
    with tf.io.TFRecordWriter("d4rl_door/train.tfrecord") as writer:
        for record in records[:1400]:  # Whole later episodes are held out, not neighbouring steps.
            writer.write(record)
    Path("door.gin").write_text(DOOR)
    assert run(["train", "--gin_configs", "door.gin"]) == 0
    assert run(["export", "--gin_configs", "door.gin", "--out", "exports/door"]) == 0

    (data,) = t2r.read_dataset(source, batch_size=len(records)).as_numpy_iterator()
    predictor, actions = t2r.load_predictor("exports/door"), data["action"]
    found = predictor.predict({"observation": data["observation"][1400:]})["action"]
    error, control = (
        np.mean((guess - actions[1400:]) ** 2) for guess in (found, actions[:1400].mean(0))
    )
    print(f"Mean squared error {error:.4f}; the training mean's {control:.4f}")
    assert error < control


def test_gin_alone_fits_the_tf1_librarys_camera_records(samples):
    path = samples / "tf1_library" / "pose_env_test_data.tfrecord"
    config = f"""
    IMAGE = {{'shape': [64, 64, 3], 'data_format': 'jpeg'}}
    GeneralRegressionModel.feature_spec = {{'state/image': %IMAGE}}
    GeneralRegressionModel.label_spec = {{'target_pose': {{'shape': [2]}}}}
    GeneralRegressionModel.conv_filters = [8, 8, 8]
    default_create_optimizer_fn.learning_rate = 1e-3
    DefaultRecordInputGenerator.file_patterns = {str(path)!r}
    train_eval_model.t2r_model = @GeneralRegressionModel()
    train_eval_model.input_generator_train = @DefaultRecordInputGenerator()
    train_eval_model.max_train_steps = 800
    train_eval_model.seed = 0
    train_eval_model.model_dir = 'run'
    """
    Path("pose.gin").write_text("\n".join(line.strip() for line in config.splitlines()))
    assert run(["train", "--gin_configs", "pose.gin"]) == 0
    assert run(["export", "--model_dir", "run", "--out", "export"]) == 0

    (data,) = t2r.read_dataset(path, batch_size=100).as_numpy_iterator()
    found = t2r.load_predictor("export").predict({"state/image": data["state/image"]})
    assert (
        np.mean((found["target_pose"] - data["target_pose"]) ** 2)
        < data["target_pose"].var(0).mean() / 2
    )
