import json
import pickle

import numpy as np
import pytest

from tensor2robot.bin.t2r import run
from tensor2robot.research.metaworld.cameras import CHANGES, CameraEnv
from tensor2robot.research.metaworld.environment import benchmark
from tensor2robot.research.metaworld.teach import score_alarms
from tensor2robot.research.teaching import trials
from tensor2robot.research.teaching.ogbench import CubeEnv

pytestmark = pytest.mark.metaworld
METRICS = ["success", "success_blind", "success_clutter"]


def run_experiment(name, out, *others, **settings):
    settings = {"num_demos": 2, "num_draws": 1, "trials_per_draw": 1, "horizon": 70} | settings
    bindings = [f"run_{name}.{key} = {value!r}" for key, value in settings.items()]
    assert run(["run", name, "--out", str(out), "--gin_bindings", *bindings, *others]) == 0
    return json.loads((out / "report.json").read_text())["metrics"]


def test_the_experiment_runs_from_demonstrations_to_a_report(tmp_path):
    metrics = [*METRICS, "success_with_base", "success_cloned"]
    base = (
        "BASE_STEPS = 51",
        "CLONING_STEPS = 2",
        "metaworld_base.task_types = ['reach-wall', 'door-close']",
    )
    found = run_experiment(
        "metaworld_teach", tmp_path, *base, task_types=["reach"], metrics=metrics
    )
    assert found.keys() == {*metrics, "success/reach", "success_unguarded"}
    assert (tmp_path / "reach.gif").exists()


def test_corrections_cost_the_steps_that_the_expert_drove(tmp_path):
    settings = {"corrections": [2], "demonstrations": [1], "correction_steps": 3}
    found = run_experiment("metaworld_corrections", tmp_path, task_types=["reach"], **settings)
    assert found["expert_steps/taught"]["mean"] == 0 < found["expert_steps/random/2"]["mean"] <= 6
    assert found["expert_steps/whole/1"]["mean"] > 6


def test_an_alarms_accuracy_is_balanced():
    notes = [
        {"unguarded": n < 3, "policy": n > 1, "novelty": False, "clock": n > 2} for n in range(4)
    ]
    scores = score_alarms([notes[:2], notes[2:]])
    means = [np.mean(scores[f"alarm_accuracy/{name}"]) for name in ("policy", "novelty", "clock")]
    assert means == pytest.approx([5 / 6, 0.5, 1])


def test_the_recorded_targets_repeat_the_experts_episode():
    for env in CameraEnv("reach", 70, cameras=[]), CubeEnv(70):
        env.cameras = []
        (episode,) = trials.demonstrate(env, [0], 1, 0.1)
        env.takes_targets = True
        env.reset(seed=0)
        assert [env.step(target)[2] for target in episode["target"]][-1]


def test_the_ur5e_is_taught_beside_its_baselines(tmp_path):
    found = run_experiment("ogbench_teach", tmp_path, "CLONING_STEPS = 2")
    assert found.keys() == {"success", "success_blind", "success_cloned"}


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
