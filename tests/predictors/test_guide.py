import os
import re
import shlex
import subprocess

import numpy as np
import pytest

from tensor2robot.bin.t2r import run
from tests.docs import ROOT, code_blocks

ARM, RECORD, TRAIN, CONTROL, ADAPT_ON_BOARD = code_blocks("robot.md", "python")
CHECKS = """
import importlib.util, numpy as np
from tensor2robot import load_predictor
from tensor2robot.errors import ExportError, NonFiniteError, SpecError

assert not any(map(importlib.util.find_spec, ["tensorflow", "keras", "gin"]))
predictor = load_predictor("learned_here.tflite")
assert predictor.get_feature_specification()["to_goal"].shape == (2, 2)
for error, call in [
    (SpecError, lambda: predictor.predict({"to_goal": [1, 2]})),
    (NonFiniteError, lambda: predictor.predict({"to_goal": np.full((2, 2), np.nan)})),
    (ExportError, lambda: load_predictor("export")),
]:
    try:
        call()
    except error as raised:
        print(raised)
"""


@pytest.fixture(scope="module")
def workstation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    (folder / "my_arm.py").write_text(ARM)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(folder)
        exec(RECORD + TRAIN, {})
        for command in code_blocks("robot.md", "sh"):
            assert run(shlex.split(command)[1:]) == 0
    return folder


def assert_reaches_the_goal(printed):
    """A policy that trusted the sensor would stop as far away as the sensor is off."""
    scope = {}
    exec(ARM, scope)
    unadapted = np.linalg.norm(scope["Arm"](101).sensor_error)
    distances = [float(text) for text in re.findall(r"distance to the goal: (\S+)", printed)]
    assert len(distances) == 4
    assert max(distances) < unadapted / 2


@pytest.mark.slow
def test_the_guides_policies_reach_the_goal(workstation, monkeypatch, capsys):
    monkeypatch.chdir(workstation)
    exec(CONTROL, {})
    exec(ADAPT_ON_BOARD, {})
    assert_reaches_the_goal(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("T2R_ROBOT_PYTHON"),
    reason="T2R_ROBOT_PYTHON does not name a Python with only requirements-robot.txt installed",
)
def test_the_robots_side_runs_without_tensorflow(workstation):
    python = os.path.abspath(os.environ["T2R_ROBOT_PYTHON"])
    result = subprocess.run(
        [python, "-c", CONTROL + ADAPT_ON_BOARD + CHECKS],
        cwd=workstation,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert_reaches_the_goal(result.stdout)
    for message in ("do not match the specs", "expected finite values", "needs TensorFlow"):
        assert message in result.stdout


@pytest.mark.slow
def test_the_reference_pages_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(*code_blocks("exports.md", "python"), scope)
    assert scope["action"].shape == (2,)
    assert (tmp_path / "reach.tflite").exists()
