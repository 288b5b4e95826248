import os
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


@pytest.mark.parametrize(("level", "is_quiet"), [(None, True), ("0", False)])
def test_what_tensorflow_logs_while_it_loads_is_kept_from_the_terminal(tmp_path, level, is_quiet):
    (tmp_path / "tensorflow.py").write_text(
        "import os\n"
        "os.write(2, b'WARNING: All log messages before absl::InitializeLog() is called\\n')\n"
        "os.write(2, b'I0000 00:00:17.26 19 port.cc:153] oneDNN is on\\nsomething else\\n')\n"
        "raise SystemExit(7)\n"
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "T2R_"))}
    environment |= {"TF_CPP_MIN_LOG_LEVEL": level} if level else {}
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from tensor2robot.bin import t2r; "
    command = [sys.executable, "-c", code + "t2r.main('train')"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 7 and done.stderr.endswith("something else\n")
    assert (done.stderr == "something else\n") == is_quiet


def test_a_command_that_a_robots_install_cannot_run_says_what_to_install(monkeypatch, capsys):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "gin", None)
        assert run(["train"]) == 1
    assert "needs gin" in capsys.readouterr().err
