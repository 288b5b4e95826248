"""Runs docs/robot.md from top to bottom, with the robot's side in processes of its own."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import tensor2robot as t2r
from tests.support.docs import ROOT, code_blocks, run_command, serve, split_commands

pytestmark = pytest.mark.slow

ARM, LOOPS, RECORD, *TEACH, REMOTE, RESTART = code_blocks("robot.md", "python")
(FIT,), (SERVE,) = map(split_commands, code_blocks("robot.md", "sh"))
ROBOT = os.environ.get("T2R_ROBOT_PYTHON")
PYTHON = os.path.abspath(ROBOT or sys.executable)
ENV = {**os.environ, "PYTHONPATH": str(ROOT)}
NO_TENSORFLOW = "\nimport sys\nassert not {'tensorflow', 'keras'} & sys.modules.keys()"
CHECKS = """
import importlib.util, numpy as np
from tensor2robot import load_predictor
from tensor2robot.errors import ExportError, NonFiniteError, SpecError

assert not any(map(importlib.util.find_spec, ["tensorflow", "keras", "gin"]))
predictor = load_predictor("task.tflite")
assert predictor.get_feature_specification()["wrist"].shape == (64, 64, 3)
for error, call in [
    (SpecError, lambda: predictor.predict({"wrist": [1, 2, 3]})),
    (NonFiniteError, lambda: load_predictor("state.tflite").predict({"x": [np.nan]})),
    (ExportError, lambda: load_predictor("export")),
]:
    try:
        call()
    except error as raised:
        print(raised)
"""


def on_robot(folder, code):
    command = [PYTHON, "-c", code + NO_TENSORFLOW]
    result = subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def trials(result):
    found = re.findall(r"(\w+): novelty (\S+), distance (\S+)", result.stdout)
    return [(status, float(novelty), float(distance)) for status, novelty, distance in found]


def assert_reaches_the_goal(trial):
    status, novelty, distance = trial
    assert status == "acting" and novelty < 1 and distance < 0.05


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    for module in (ARM, LOOPS):
        (folder / module.split()[1]).write_text(module)
    assert not on_robot(folder, RECORD).stderr
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_command(FIT)
        ramp = np.linspace(0, 1, 20)[:, None]
        t2r.teach({"x": ramp, "action": ramp**2}, "export").save("state.tflite")
    return folder


@pytest.fixture(scope="module")
def taught(folder):
    return on_robot(folder, "".join(TEACH))


def test_the_robot_is_unsure_far_from_its_demonstrations_until_it_is_corrected(taught):
    near, (status, novelty, distance), corrected = trials(taught)
    assert_reaches_the_goal(near)
    assert status == "unsure" and novelty > 1
    assert distance == round(np.hypot(0.85, 0.85), 2)
    assert re.fullmatch(r"The policy is unsure .* Holding still\.\n", taught.stderr)
    assert_reaches_the_goal(corrected)


def test_the_served_task_acts_as_the_robots_own_did(folder, taught):
    with serve(SERVE, PYTHON, cwd=folder, env=ENV) as port:
        result = on_robot(folder, REMOTE.replace("8000", port))
    assert (trials(result), result.stderr) == (trials(taught)[-1:], "")


def test_teaching_goes_on_after_a_restart(folder, taught):
    result = on_robot(folder, RESTART)
    assert re.findall(r"(\d+) steps of 'reach the ball'", result.stdout) == ["20"] * 6
    assert_reaches_the_goal(*trials(result))


@pytest.mark.skipif(
    not ROBOT,
    reason="T2R_ROBOT_PYTHON does not name a Python with only requirements-robot.txt installed",
)
def test_a_robot_with_no_tensorflow_still_gets_clear_errors(folder, taught):
    printed = on_robot(folder, CHECKS).stdout
    for message in ("do not match the specs", "expected finite values", "needs TensorFlow"):
        assert message in printed
