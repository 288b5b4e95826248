import json
from pathlib import Path

import gin
import numpy as np
import pytest

from tensor2robot import config
from tensor2robot.bin.t2r import run
from tensor2robot.errors import ConfigError
from tensor2robot.meta_learning.experiments import trials
from tensor2robot.research import metaworld
from tensor2robot.research.metaworld.environment import MetaWorldEnv
from tensor2robot.research.metaworld.few_shot import bench, methods, scene, training_data

CONFIGS = Path(metaworld.__file__).parent / "configs"
TINY = [
    "STEPS = 60",
    "PRETRAINING_STEPS = 60",
    "run_metaworld_few_shot.training_types = ['reach', 'push']",
    "run_metaworld_few_shot.num_demos = 2",
    "run_metaworld_few_shot.num_draws = 2",
    "run_metaworld_few_shot.trials_per_draw = 1",
    "run_metaworld_few_shot.curve_demos = [2]",
    "run_metaworld_few_shot.curve_trials_per_draw = 1",
    "run_metaworld_few_shot.horizon = 6",
    "record_task_types.demos = 9",
    "record_task_types.noisy = 1",
    "MAMLModel.num_inner_loop_steps = 1",
    "MAMLModel.num_test_inner_loop_steps = 1",
    "pretrained/fine_tuned.num_steps = 2",
    "scratch/fine_tuned.num_steps = 2",
]


@pytest.mark.metaworld
def test_a_tiny_run_reports_the_learner_beside_every_control(tmp_path):
    bindings = [word for binding in TINY for word in ("--gin_bindings", binding)]
    assert run(["run", "metaworld_few_shot", "--out", str(tmp_path), *bindings]) == 0
    metrics = json.loads((tmp_path / "report.json").read_text())["metrics"]
    for control in ("fine_tuned", "scratch", "nearest_neighbor", "plain_kernel", "maml"):
        assert metrics[f"success_{control}"]["n"] == 10
    # No type can be done in six steps, but the types' scenes differ from the first.
    assert metrics["success"]["mean"] == metrics["success_wrong_demos"]["mean"] == 0
    assert metrics["novelty_auroc"]["mean"] > 0.6
    assert {f"success_{task_type}" for task_type in scene.TEST_TYPES} < metrics.keys()
    assert {path.suffix for path in tmp_path.glob("metaworld_few_shot.*")} == {".png", ".gif"}


@pytest.mark.metaworld
@pytest.mark.parametrize("subset, task_type", [("test", "stick-pull"), ("validation", "assembly")])
def test_a_type_that_is_held_out_cannot_train(subset, task_type, tmp_path):
    with pytest.raises(ConfigError, match=task_type):
        metaworld.run_metaworld_few_shot(tmp_path, 0, {}, subset, training_types=[task_type])


@pytest.mark.metaworld
@pytest.mark.parametrize("task_type", scene.TEST_TYPES + scene.VALIDATION_TYPES)
def test_success_comes_at_the_same_step_as_in_the_untouched_benchmark(task_type):
    envs = (
        scene.FewShotEnv(task_type),
        MetaWorldEnv(f"{task_type}-v3", horizon=scene.HORIZON),
    )
    for seed in range(3):
        ours, theirs = (trials.play(e, trials.NoisyExpert(e, 0.2, seed), seed) for e in envs)
        assert ours.success == theirs.success
        np.testing.assert_array_equal(*([s.action for s in e.steps] for e in (ours, theirs)))


@pytest.mark.metaworld
@pytest.mark.parametrize("task_type", ["pick-place-wall", "stick-pull"])
def test_the_quick_test_of_a_grasp_agrees_with_the_benchmarks(task_type):
    env, found = scene.FewShotEnv(task_type), []
    inner = env._env

    def both(geom):
        found.append((env._is_gripped(geom), type(inner).touching_object(inner, geom)))
        return found[-1][1]

    inner.touching_object = both
    scene.demonstrate(env, 0)
    assert set(found) == {(True, True), (False, False)}


def test_the_validation_settings_parse_and_keep_off_the_test_types():
    names = ("metaworld_few_shot", "metaworld_few_shot_validation")
    config.parse_gin_config([CONFIGS / f"{name}.gin" for name in names], [])
    assert gin.query_parameter("run_metaworld_few_shot.subset") == "validation"
    assert not set(scene.VALIDATION_TYPES) & set(scene.TEST_TYPES)


def test_a_moved_scene_keeps_its_actions_pointing_at_the_object():
    random = np.random.default_rng(0)
    points = random.uniform(-0.5, 0.5, (6, 4, 3))
    state = scene.encode_state(points, np.ones((6, 1)), True)
    action = np.concatenate([points[:, 1] - points[:, 0], np.ones((6, 1))], -1)[:, None]
    for _ in range(10):
        moved, turned = training_data.move_scene(random, state, action)
        places = scene.decode_state(moved)[0]
        assert np.abs(places - points).max() > 0.05
        np.testing.assert_allclose(turned[:, 0, :3], places[:, 1] - places[:, 0], atol=0.04)
        assert (turned[..., 3] == 1).all()


def test_the_interval_widens_when_trials_that_share_demonstrations_agree():
    together = np.repeat([[[True], [False], [True], [False]]] * 2, 10, axis=2)
    apart = np.tile([True, False], (2, 4, 5))
    wide, narrow = (bench.summarize_trials(values) for values in (together, apart))
    assert wide["mean"] == narrow["mean"] == 0.5
    assert wide["ci95"] > 3 * narrow["ci95"] > 0.3


def test_placements_average_to_the_auroc():
    assert bench.rank_against([3, 1], [0, 1, 2, 4]).mean() == (3 + 1.5) / 8


@pytest.mark.parametrize(
    "adapt", [methods.nearest_neighbors(None, 1), methods.plain_kernel(None, 1.0, 1e-6)]
)
def test_the_controls_with_no_training_repeat_what_they_were_shown(adapt):
    random = np.random.default_rng(0)
    features, action = {"state": random.normal(size=(9, 3))}, random.normal(size=(9, 8, 4))
    predictor = adapt([scene.Episode(features["state"], action, action)])
    found = [predictor.predict({"state": state})["action"] for state in features["state"]]
    np.testing.assert_allclose(found, action, atol=1e-3)
