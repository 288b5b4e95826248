import gin
import numpy as np

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.predictors import describe_export

CONFIG = """
GeneralRegressionModel.feature_spec = {'state': {'shape': [3]}}
GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}
GeneralRegressionModel.hidden_sizes = [4]
train_eval_model.t2r_model = @GeneralRegressionModel()
train_eval_model.input_generator_train = @DefaultRandomInputGenerator()
train_eval_model.max_train_steps = 2
"""


def test_a_run_exports_from_its_own_config_or_from_gin_files(tmp_path, capsys):
    def output_of(*argv):
        gin.clear_config()
        assert run([str(argument) for argument in argv]) == 0
        return capsys.readouterr().out.strip()

    config, model_dir = tmp_path / "train.gin", tmp_path / "run"
    config.write_text(f"{CONFIG}train_eval_model.model_dir = '{model_dir}'")
    output_of("train", "--gin_configs", config)
    paths = [
        output_of("export", "--model_dir", model_dir),
        output_of("export", "--gin_configs", config, "--format", "litert"),
    ]
    paths.append(output_of("export", "--from_export", paths[0], "--out", tmp_path / "a.tflite"))
    assert paths[1].startswith(str(model_dir / "export" / "litert"))
    found = [(about["format"], about["global_step"]) for about in map(describe_export, paths)]
    assert found == [("savedmodel", 2), ("litert", 2), ("litert", 2)]
    first, *rest = [t2r.load_predictor(p).predict({"state": [1, 2, 3]})["action"] for p in paths]
    np.testing.assert_allclose(rest, [first, first], atol=1e-4)
    assert describe_export(model_dir) is None


def test_a_folder_without_checkpoints_stops_the_command(tmp_path, capsys):
    assert run(["export", "--model_dir", str(tmp_path)]) == 1
    assert str(tmp_path) in capsys.readouterr().err
