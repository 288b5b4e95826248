import importlib.util

import numpy as np
import pytest

from tensor2robot.bin.t2r import run
from tensor2robot.meta_learning.experiments import trials
from tensor2robot.research.metaworld import ml1, ml10
from tensor2robot.research.metaworld.environment import benchmark
from tensor2robot.rollouts import DemonstrationPolicy


@pytest.fixture(scope="module")
def pushing():
    return ml1._create_environments("push-v3", 0)


@pytest.mark.metaworld
def test_no_two_subsets_share_a_goal(pushing):
    assert len({tuple(goal) for env in pushing.values() for goal in env._goals}) == 150


@pytest.mark.metaworld
def test_an_episode_hides_the_goal_and_draws_a_new_object(pushing):
    env, starts = pushing["validation"], []
    for task, layout in [(0, 0), (1, 0), (1, 1)]:
        env.reset_task(task)
        episode = trials.play(env, DemonstrationPolicy(env), layout)
        assert episode.success
        starts.append(episode.steps[0].obs["gripper_pose"])
    np.testing.assert_array_equal(starts[0], starts[1])
    assert np.abs(starts[1] - starts[2]).max() > 0.01


@pytest.mark.metaworld
def test_the_validation_types_are_outside_ml10():
    task_types = {task_type for half in benchmark().env_dict.ML10_V3.values() for task_type in half}
    assert len(task_types) == 15 and not task_types & set(ml10._VALIDATION_TYPES)


@pytest.mark.skipif(bool(importlib.util.find_spec("metaworld")), reason="the extra is installed")
def test_the_missing_extra_is_named(tmp_path, capsys):
    assert run(["run", "metaworld_ml10", "--out", str(tmp_path)]) == 1
    assert 'pip install ".[metaworld]"' in capsys.readouterr().err
