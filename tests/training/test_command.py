import gin
import numpy as np
import pytest
import tensorflow as tf

from tensor2robot.bin import t2r
from tensor2robot.data import RecordWriter
from tensor2robot.training import meaning
from tests.support.jobs import ACTIONS, STATES, assert_same_state, saved
from tests.support.toys import Reach

CONFIG = """
train_eval_model.t2r_model = @GeneralRegressionModel()
train_eval_model.input_generator_train = @train/DefaultRecordInputGenerator()
train_eval_model.max_train_steps = 5
train_eval_model.model_summaries = False
train_eval_model.jit_compile = False
train/DefaultRecordInputGenerator.file_patterns = '{folder}/*.tfrecord'
train/DefaultRecordInputGenerator.batch_size = 4
GeneralRegressionModel.feature_spec = {{'joints': {{'shape': [3]}}}}
GeneralRegressionModel.label_spec = {{'action': {{'shape': [2]}}}}
GeneralRegressionModel.hidden_sizes = []
GeneralRegressionModel.create_optimizer_fn = @create_momentum_optimizer()
create_momentum_optimizer.learning_rate_fn = @create_exp_decaying_learning_rate
create_exp_decaying_learning_rate.initial_learning_rate = 0.1
create_exp_decaying_learning_rate.decay_steps = 2
"""


@pytest.fixture
def command(tmp_path):
    specs = Reach().get_feature_specification("train"), Reach().get_label_specification("train")
    with RecordWriter(tmp_path / "rows.tfrecord", *specs) as writer:
        for state, action in zip(STATES, ACTIONS, strict=True):
            writer.write({"state": state}, {"action": action})
    (tmp_path / "job.gin").write_text(CONFIG.format(folder=tmp_path))
    return ["train", f"--gin_configs={tmp_path}/job.gin", f"--model_dir={tmp_path}/run"]


def test_the_operative_config_alone_repeats_a_run_that_had_no_seed(command, tmp_path, capsys):
    assert t2r.run(command) == 0
    assert capsys.readouterr().out == f"{tmp_path}/run is at step 5\n"
    gin.clear_config()
    operative = f"--gin_configs={tmp_path}/run/operative_config-0.gin"
    assert t2r.run(["train", operative, f"--model_dir={tmp_path}/again"]) == 0
    assert_same_state(tmp_path / "run", tmp_path / "again")


@pytest.mark.parametrize(
    ("binding", "cause"),
    [
        ("GeneralRegressionModel.feature_spec = {'joints': {'shape': [7]}}", "rows.tfrecord"),
        ("train/DefaultRecordInputGenerator.file_patterns = 'none/*.tfrecord'", "none/*.tfrecord"),
        ("train_eval_model.max_steps = 3", "max_train_steps"),
        ("create_exp_decaying_learning_rate.initial_learning_rate = 1e30", "at step 2"),
    ],
)
def test_bad_input_gives_a_short_message_and_no_traceback(command, capsys, binding, cause):
    assert t2r.run([*command, f"--gin_bindings={binding}"]) == 1
    message = capsys.readouterr().err.split("t2r: error: ")[1]
    assert cause in message and "Traceback" not in message and len(message) < 700


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_a_bad_record_is_named_at_once_or_on_the_way(
    command, tmp_path, capsys, monkeypatch, jit_compile
):
    path = str(tmp_path / "rows.tfrecord")
    records = list(tf.data.TFRecordDataset(path).as_numpy_iterator())
    with tf.io.TFRecordWriter(path) as writer:
        for record in [*records * 5, b"\xff\xfe not an example"]:
            writer.write(record)
    bindings = ["train_eval_model.max_train_steps = 99", f"train_eval_model.{jit_compile=}"]
    assert t2r.run([*command, "--gin_bindings", *bindings]) == 1
    assert f"{path}, record 11" in capsys.readouterr().err
    monkeypatch.setattr(meaning, "_measure_ranges", lambda *_: {})  # As if it lay further on.
    assert t2r.run([*command, "--gin_bindings", *bindings]) == 1
    assert f"{path}, record 11" in capsys.readouterr().err
    assert np.isfinite(saved(tmp_path / "run").variables["head/dense/kernel"]).all()
