import json
import shlex
import sys
from pathlib import Path

import gin
import pytest

from tensor2robot._internal import optional
from tensor2robot.bin.sweep import explain_failure, plan_jobs, run_all
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError

CONFIG = """
train_eval_model.t2r_model = @GeneralRegressionModel()
train_eval_model.input_generator_train = @DefaultRandomInputGenerator()
train_eval_model.input_generator_eval = @DefaultRandomInputGenerator()
train_eval_model.max_train_steps = 2
train_eval_model.eval_steps = 1
train_eval_model.model_summaries = False
train_eval_model.jit_compile = False
GeneralRegressionModel.feature_spec = {'joints': {'shape': [3]}}
GeneralRegressionModel.label_spec = {'action': {'shape': [2]}}
GeneralRegressionModel.hidden_sizes = []
"""
SWEEP = ["sweep", "train", "--gin_configs", "my job.gin", "--out", "out [1]"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my job.gin").write_text(CONFIG)


def printed(capsys, *arguments):
    capsys.readouterr()
    assert run([*arguments, "--print"]) == 0
    return [shlex.split(line)[1:] for line in capsys.readouterr().out.splitlines()]


def test_a_jobs_folder_depends_on_its_settings_and_seed_alone():
    few = plan_jobs(["a.x = 1e-2, [1, 2]", "s/b.y='A', 'a', @f()"], [0, 1])
    more = plan_jobs(["s/b.y = @f(), 'z', 'a', 'A'", "a.x = [1,2], 0.01"], [1, 0, 7])
    assert len({job.name.lower() for job in few}) == 12
    assert {job.name for job in few} < {job.name for job in more}
    assert few[2].bindings == ("a.x = 0.01", "s/b.y = @f()")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.x = relu, tanh", "needs quotes"),
        ("a.x", "expected NAME = VALUE"),
        ("a.x = [1, 2", "expected NAME = VALUE"),
        ("a.x = [1, 2]", "leave out the brackets"),
        ("a.x = 0.1, 1e-1", "found 0.1 again"),
        ("train_eval_model.seed = 1, 2", "--seeds"),
    ],
)
def test_values_that_cannot_be_meant_are_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        plan_jobs([text], [0])


def test_commands_run_side_by_side_and_a_failure_stops_no_other(tmp_path):
    meet = "import os, time\nopen('{}', 'w')\nwhile not os.path.exists('{}'): time.sleep(0.01)"
    code = {"bad": "1 / 0", "a": meet.format("a", "b"), "b": meet.format("b", "a")}
    commands = {f"logs/{name}": [sys.executable, "-c", text] for name, text in code.items()}
    assert dict(run_all(commands, 2)) == {"logs/bad": 1, "logs/a": 0, "logs/b": 0}
    assert explain_failure("logs/bad", 1) == "ZeroDivisionError: division by zero"


def test_printed_jobs_make_a_sweep_that_resumes_and_compares(tmp_path, capsys):
    sweep = [*SWEEP, "--seeds", "4", "--vary", "default_create_optimizer_fn.learning_rate = 0, 0.1"]
    commands = printed(capsys, *sweep)
    for done, command in enumerate(commands, 1):
        assert run(command) == 0
        gin.clear_config()
        assert printed(capsys, *sweep) == commands[done:]
    assert run(["compare", "out [1]"]) == 0
    rows = json.loads((tmp_path / "out [1]/comparison.json").read_text())["rows"]
    assert [row["settings"] for row in rows] == [{"learning_rate": "0"}, {"learning_rate": "0.1"}]
    assert rows[1]["difference"]["mean"] == rows[1]["values"][0] - rows[0]["values"][0] != 0

    assert len(printed(capsys, *sweep, "--gin_bindings=train_eval_model.max_train_steps=3")) == 2
    assert run([*sweep, "--gin_bindings=GeneralRegressionModel.hidden_sizes=[4]"]) == 1
    assert "hidden_sizes: was [], now [4]" in capsys.readouterr().err


def test_an_experiments_jobs_get_their_seeds_and_a_typo_starts_none(tmp_path, capsys):
    commands = printed(capsys, "sweep", "run", "Sinusoid", "--out", "a", "--seeds", "0,5")
    assert commands[1] == ["run", "sinusoid", "--out=a/seed-5", "--seed=5"]
    assert run([*SWEEP, "--vary", "train_eval_model.eval_step = 1, 2"]) == 1
    assert "Did you mean 'eval_steps'" in capsys.readouterr().err
    assert not (tmp_path / "out [1]").exists()


@pytest.mark.slow
def test_a_failed_job_is_reported_and_alone_is_left_to_do(capsys):
    sweep = [*SWEEP, "--seeds", "0", "--vary", "train_eval_model.eval_steps = -1, 1"]
    assert run([*sweep, "--jobs", "2"]) == 1
    message = capsys.readouterr().err
    assert "1 of 2 jobs failed" in message and "expected a whole number" in message
    [left] = printed(capsys, *sweep)
    assert "--gin_bindings=train_eval_model.eval_steps = -1" in left


@pytest.mark.parametrize(
    ("visible", "cards", "at_once", "expected"),
    [
        (None, 2, 3, ["0", "1", "0"]),
        (None, 4, 2, ["0,2", "1,3"]),
        ("5,7", 8, 2, ["5", "7"]),
        ("", 2, 2, ["", ""]),
        (None, 0, 2, ["unset", "unset"]),
    ],
)
def test_jobs_are_spread_over_the_gpus(monkeypatch, visible, cards, at_once, expected):
    monkeypatch.setattr(optional, "list_nvidia_cards", lambda: ["a card"] * cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    code = "import os; print(os.environ.get('CUDA_VISIBLE_DEVICES', 'unset'))"
    commands = {f"logs/{n}": [sys.executable, "-S", "-c", code] for n in range(at_once)}
    assert not any(dict(run_all(commands, at_once)).values())
    assert [Path(log).read_text().strip() for log in commands] == expected
