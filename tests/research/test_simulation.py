import itertools

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tensor2robot.errors import ConfigError, SpecError
from tensor2robot.meta_learning.experiments import trials
from tensor2robot.research import bcz, qtopt, vrgripper
from tensor2robot.research.bcz.environment import InstructionEnv
from tensor2robot.research.simulation import GRIPPER, SHAPES, RayCamera, Scene, Thing
from tensor2robot.research.simulation.scene import FLOOR, OPEN, close_and_lift
from tensor2robot.research.simulation.things import list_shapes, scatter
from tensor2robot.research.vrgripper.environment import BeltPushEnv, HandPushEnv, LookalikePushEnv
from tensor2robot.rollouts import DemonstrationPolicy

pytestmark = pytest.mark.both_engines
SUBSETS = ("train", "validation", "test")
RED = ((1.0, 0.0, 0.0),)
PUSHING = [
    vrgripper.PushEnv,
    vrgripper.BlockedPushEnv,
    LookalikePushEnv,
]


@pytest.mark.parametrize("items_of", [list_shapes, bcz.environment.list_tasks])
def test_no_two_subsets_share_anything(items_of):
    for first, second in itertools.combinations(SUBSETS, 2):
        assert items_of(first) and items_of(second)
        assert not set(items_of(first)) & set(items_of(second))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_thing_rests_until_fingers_close_on_it(shape):
    scene = Scene(GRIPPER, [0, 0, FLOOR, 0, OPEN, OPEN], [Thing(shape, RED)], [(0, 0, 0)])
    scene.move(scene.joints, 0.5)
    np.testing.assert_allclose(scene.positions, 0, atol=1e-3)
    close_and_lift(scene)
    assert scene.lifted == 0


def test_fingers_that_miss_lift_nothing():
    scene = Scene(GRIPPER, [0.07, 0, FLOOR, 0, OPEN, OPEN], [Thing("bar", RED)], [(0, 0, 0)])
    close_and_lift(scene)
    assert scene.lifted is None


def test_from_above_x_is_right_and_y_is_up():
    scene = Scene(GRIPPER, [1, 0, 0.1, 0, OPEN, OPEN], [Thing("disc", RED)], [(0.1, 0.2, 0)])
    camera = RayCamera(pitch=90, distance=1.03, field_of_view=2 * np.degrees(np.arctan(0.32)))
    mask = scene.segment(camera) == 0
    np.testing.assert_allclose(np.argwhere(mask).mean(0), [11.5, 41.5], atol=0.6)
    assert (scene.render(camera)[mask] == [255, 0, 0]).all()


def test_too_many_objects_are_refused():
    with pytest.raises(ConfigError, match="no room"):
        scatter(np.random.default_rng(0), 9, (0.05, 0.05), 0.1)


@pytest.mark.parametrize(
    "create",
    [
        *PUSHING,
        BeltPushEnv,
        HandPushEnv,
        qtopt.GraspEnv,
        qtopt.ClutterGraspEnv,
        InstructionEnv,
    ],
)
def test_an_environment_keeps_gymnasiums_contract(create):
    env = create()
    getattr(env, "reset_task", lambda _: None)(0)
    check_env(env, skip_render_check=True)
    with pytest.raises(SpecError, match="finite action"):
        env.step(np.full(env.action_space.shape, np.nan))


@pytest.mark.parametrize("create", [*PUSHING, InstructionEnv])
def test_the_expert_succeeds_and_a_replay_in_another_layout_mostly_fails(create):
    env, expert, replayed = create("validation"), [], []
    for task in range(20):
        env.reset_task(task)
        demo = trials.play(env, DemonstrationPolicy(env), 100 + task)
        expert.append(demo.success)
        replayed.append(trials.play(env, trials.Replay(demo), 200 + task).success)
    assert sum(expert) >= 17 and sum(replayed) <= 12


def test_only_an_attempt_reveals_the_blocked_half():
    env, seen = vrgripper.BlockedPushEnv(), []
    env.reset_task(0)
    for env._open_half in (0, 1):
        demo = trials.play(env, DemonstrationPolicy(env), 1, demonstration=True)
        attempt = trials.play(env, DemonstrationPolicy(env), 2, informed=False)
        images = [step.obs["image"] for step in (*demo.steps, attempt.steps[0])]
        seen.append((images, attempt.success))
    np.testing.assert_array_equal(seen[0][0], seen[1][0])
    assert seen[0][1] != seen[1][1]
