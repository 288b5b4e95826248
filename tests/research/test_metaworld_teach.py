import json
import pickle

import numpy as np
import pytest

from tensor2robot.bin.t2r import run
from tensor2robot.research.metaworld.cameras import CHANGES, CameraEnv
from tensor2robot.research.metaworld.environment import benchmark

pytestmark = pytest.mark.metaworld
METRICS = ["success", "success_blind", "success_clutter"]


def test_the_experiment_runs_from_demonstrations_to_a_report(tmp_path):
    settings = {
        "task_types": ["reach"],
        "metrics": METRICS,
        "num_demos": 2,
        "num_draws": 1,
        "trials_per_draw": 1,
        "horizon": 70,
    }
    bindings = [f"run_metaworld_teach.{name} = {value!r}" for name, value in settings.items()]
    assert run(["run", "metaworld_teach", "--out", str(tmp_path), "--gin_bindings", *bindings]) == 0
    found = json.loads((tmp_path / "report.json").read_text())["metrics"]
    assert found.keys() == {*METRICS, "success/reach"} and (tmp_path / "reach.gif").exists()


def test_a_layout_is_what_the_benchmarks_own_task_gives():
    env = CameraEnv("disassemble", 10, cameras=[])
    env.reset(seed=3)
    kind = type(env._env)
    fields = {"env_cls": kind, "rand_vec": env._env._last_rand_vec, "partially_observable": False}
    theirs = kind()
    theirs.set_task(benchmark().Task("disassemble-v3", pickle.dumps(fields)))
    expected = theirs.reset()[0]
    np.testing.assert_allclose(env._state[4:7], expected[4:7], atol=1e-4)
    np.testing.assert_allclose(env._state[-3:], expected[-3:], atol=1e-4)


def test_each_change_shows_in_the_pictures_and_leaves_the_layout():
    env = CameraEnv("box-close", 10)
    plain, layout = env.reset(seed=0)[0], env._state.copy()
    for env.change in CHANGES:
        assert not np.array_equal(env.reset(seed=0)[0]["corner"], plain["corner"]), env.change
        np.testing.assert_allclose(env._state[4:7], layout[4:7], atol=1e-6)
    env.change = None
    np.testing.assert_array_equal(env.reset(seed=0)[0]["corner"], plain["corner"])
