import subprocess
import sys

import gin
import pytest

import tensor2robot as t2r
from tensor2robot.bin.t2r import run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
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


def test_importing_and_asking_for_help_load_no_tensorflow():
    code = """
import contextlib, sys
from tensor2robot.bin import t2r
for command in [[], *([name] for name in t2r.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        t2r.run([*command, "--help"])
t2r.run(["run"])
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pose_env" in done.stdout
