import os
import subprocess
import sys

import gin
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_gin_files_are_read_as_people_save_them(tmp_path, encoding):
    folder = tmp_path / "mes données, v2"
    folder.mkdir()
    (folder / "base.gin").write_bytes("train_eval_model.model_dir = 'é'\r\n".encode(encoding))
    (folder / "my run.gin").write_bytes("include 'base.gin'  # ü\r\n".encode(encoding))
    t2r.parse_gin_config(folder / "my run.gin")
    assert gin.query_parameter("train_eval_model.model_dir") == "é"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gin_bindings", "train_eval_modl.seed = 1"], "Did you mean 'train_eval_model'?"),
        (["--gin_bindings", "train_eval_model.sed = 1"], "Did you mean 'seed'?"),
        (["--gin_bindings", "train_eval_model.t2r_model = @MAMLModle()"], "mean 'MAMLModel'?"),
        (["--gin_bindings", "train_eval_model.model_dir = runs/a"], "needs quotes"),
        (["--gin_bindings", "train_eval_model.t2r_model = @MAMLModel()"], "base_model"),
        (["--gin_bindings", "train_eval_model.seed = %SEED"], "SEED"),
        (["--gin_bindings", "import no_such_module"], "no_such_module"),
        (["--gin_bindings", "MAMLModel.create_optimiser_fn = 1"], "mean 'create_optimizer_fn'?"),
        (["--gin_configs", "absent.gin"], "absent.gin"),
    ],
)
def test_a_mistake_in_gin_is_one_short_message(capsys, arguments, message):
    assert run(["train", *arguments]) == 1
    printed = capsys.readouterr().err
    assert message in printed and len(printed.splitlines()) <= 4, printed


def test_importing_and_asking_for_help_load_nothing_heavy():
    code = """
import contextlib, sys
from tensor2robot.bin import t2r
for command in [[], *([name] for name in t2r.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        t2r.run([*command, "--help"])
    heavy = {"fsspec", "gin", "gymnasium", "keras", "matplotlib", "numpy", "tensorflow"}
    assert not heavy & set(sys.modules), (command, heavy & set(sys.modules))
t2r.run(["run"])
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pose_env" in done.stdout


def test_importing_changes_nothing_in_the_process_and_the_command_sets_tensorflow_up():
    code = """
import contextlib, os, sys
before = dict(os.environ), list(sys.meta_path)
from tensor2robot.bin import t2r
assert before == (dict(os.environ), sys.meta_path)
with contextlib.suppress(SystemExit):
    t2r.main("--version")
assert os.environ["TF_CPU_ALLOCATOR_USE_BFC"] == "true" and sys.meta_path == before[1]
assert os.environ["TF_CPP_MIN_LOG_LEVEL"] == "1"
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    environment["TF_CPP_MIN_LOG_LEVEL"] = "1"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_an_include_counts_where_it_stands_and_errors_keep_their_line(tmp_path):
    (tmp_path / "base.gin").write_text("A = 2\nB = 2\n")
    (tmp_path / "job.gin").write_text("A = 1\ninclude 'base.gin'\nB = 3\nno_such.thing = 1\n")
    with pytest.raises(ConfigError, match=r"job.gin., line 4"):
        t2r.parse_gin_config(tmp_path / "job.gin")
    assert (gin.query_parameter("%A"), gin.query_parameter("%B")) == (2, 3)


STORED = """
import tensor2robot.utils.mocks
import tensor2robot.research.sinusoid.gone.long_ago
import tensor2robot.hooks.td3

SPLIT = True
train_eval_model.t2r_model = \\
    @MockT2RModel()
train_eval_model.input_generator_train = @GoneGenerator()
train_eval_model.gone_parameter = None
MockT2RModel.multi_dataset = %SPLIT
MockT2RModel.gone_parameter = 1
scope/GoneGenerator.size = 1
"""


def test_a_stored_config_opens_without_what_has_since_gone(tmp_path, capsys):
    from tensor2robot.checkpoints import save_model
    from tensor2robot.testing import MockT2RModel

    save_model(MockT2RModel(multi_dataset=True), tmp_path, 1)
    (tmp_path / "operative_config-0.gin").write_text(STORED)
    assert run(["export", "--model_dir", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert list(t2r.load_predictor(tmp_path / "out").feature_specs) == ["x1", "x2"]

    assert run(["train", "--gin_configs", str(tmp_path / "operative_config-0.gin")]) == 1
    assert "No configurable matching reference '@GoneGenerator()'" in capsys.readouterr().err
    (tmp_path / "operative_config-0.gin").write_text("import my_lost_models\n")
    with pytest.raises(ConfigError, match="my_lost_models"):
        t2r.parse_gin_config(tmp_path / "operative_config-0.gin")


def test_a_command_that_a_robots_install_cannot_run_says_what_to_install(monkeypatch, capsys):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "gin", None)
        assert run(["train"]) == 1
    assert "needs gin" in capsys.readouterr().err
