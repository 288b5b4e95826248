"""What each harder task hides from a simple rule, and that the rules are honest controls."""

import itertools
import re

import numpy as np

from tensor2robot.meta_learning.experiments import trials
from tensor2robot.research import qtopt, vrgripper
from tensor2robot.research.bcz import instructions
from tensor2robot.research.bcz.environment import Task
from tensor2robot.research.qtopt import experiment, networks
from tensor2robot.research.shifts import InDimLight, Late
from tensor2robot.research.simulation.things import SHAPES, draw_shape
from tensor2robot.research.vrgripper.environment import BeltPushEnv, HandPushEnv, LookalikePushEnv
from tensor2robot.rollouts import DemonstrationPolicy


def test_training_has_none_of_the_named_shapes_and_the_other_subsets_share_none():
    random = np.random.default_rng(0)
    train, validation, test = (
        {draw_shape(subset, random) for _ in range(100)}
        for subset in ("train", "validation", "test")
    )
    assert len(train) == 100 and not train & {*SHAPES, *map(tuple, SHAPES.values())}
    assert not validation & test and validation | test == set(SHAPES)


def test_a_scene_alone_does_not_tell_which_lookalike_is_the_tasks():
    env, twins = LookalikePushEnv("validation"), []
    env.reset_task(0)
    env.reset(seed=0)
    for task in range(300):
        env.reset_task(task)
        target, *others = env._draw_things(3)
        twins.append(sum(t.colors == target.colors or t.shape == target.shape for t in others))
    assert 75 <= twins.count(2) <= 125 and twins.count(1) + twins.count(2) == 300


def test_outlines_tell_objects_of_one_colour_apart_where_colour_cannot():
    cls = LookalikePushEnv
    by_outline, by_color = (vrgripper.MatchingRule(cls, weight) for weight in (4.0, 0.0))
    env = cls("validation", same_color=True)
    found, _ = trials.run_one_shot_trials(
        env, by_outline, 0, "validation", 12, False, {"c": by_color}
    )
    assert sum(found["success"]) >= 10 and sum(found["success_c"]) <= 7


def test_a_person_does_the_robots_task_and_has_no_sensor():
    robot, person = LookalikePushEnv(), HandPushEnv()
    for task in range(3):
        robot.reset_task(task), person.reset_task(task)
        demo = trials.play(person, DemonstrationPolicy(person), task)
        assert person._object == robot._object and demo.success
        assert not np.any([step.obs["gripper_pose"] for step in demo.steps])


def test_only_an_attempt_reveals_how_far_the_belt_carries():
    env, seen = BeltPushEnv(), []
    env.reset_task(1)
    for env._carry in (-0.17, 0.17):
        expert = DemonstrationPolicy(env)
        demo = trials.play(env, expert, 1, demonstration=True)
        attempt = trials.play(env, expert, 2, informed=False)
        assert trials.play(env, expert, 2).success and not attempt.success
        seen.append(([step.obs["image"] for step in demo.steps], attempt.steps[-1].obs["image"]))
    np.testing.assert_array_equal(seen[0][0], seen[1][0])
    assert np.any(seen[0][1] != seen[1][1])


def test_the_nearest_blob_is_enough_on_a_clear_table_but_not_in_clutter():
    def wins(env, rule):
        return sum(trials.play(env, rule(), key).success for key in range(10))

    clear, clutter = qtopt.GraspEnv("validation"), qtopt.ClutterGraspEnv("validation")
    assert wins(clear, experiment.NearestBlobBaseline) >= 8
    assert (
        wins(clutter, experiment.NearestBlobBaseline)
        <= 4
        < wins(clutter, experiment.ClearanceBaseline)
    )


def test_a_glimpse_reads_the_place_that_a_move_and_a_turn_lead_to():
    maps, ahead = np.zeros((1, 20, 20), np.float32), np.float32([[0, 0.03]])
    maps[0, :10, :10] = 1  # Ahead, and to the left.
    moves = np.float32([[[0, -0.02, 0], [0, 0.02, 0], [np.pi / 2, 0.02, 0.01], [0, 9, 0]]])
    found = networks.glimpses(maps, np.float32([[0.05]]), moves, ahead)
    np.testing.assert_allclose(found[0, :, 0], [1, 0, 1, 0.4])


def test_no_two_subsets_of_wordings_share_a_verb_a_noun_or_a_synonym():
    def choices(words):
        return set("|".join([*words[:4], *words.names.values()]).split("|")) - {""}

    for first, second in itertools.combinations(instructions._WORDS.values(), 2):
        assert not choices(first) & choices(second)
    said = instructions.draw_wording("lift", "red", "test", np.random.default_rng(0))
    assert re.search("the (red|crimson) (item|trinket)", said)


def test_an_unknown_word_is_read_as_the_known_one_that_it_is_like():
    known = ["lift", "left", "red", "blue"]
    vectors = dict(zip(known, np.eye(4), strict=True)) | {"navy": np.array([0, 0.1, 0.1, 0.9])}
    lessons = [(f"{s} {c}", Task(s, c)) for s in known[:2] for c in known[2:]]
    texts = [text for text, _ in lessons]
    reader = instructions.Reader(instructions.word_likeness(vectors.get, texts), lessons, 0.1)
    assert reader.read("lift navy", ["red", "blue"]) == Task("lift", "blue")
    assert reader("lift navy").round().tolist() == [1, 0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert instructions.bag_of_words(texts)("lift navy").tolist() == [0, 0, 1, 0]


class Echo:
    def sample_action(self, observation, explore_prob=None):
        return observation, None


def test_shifts_change_what_a_policy_senses_and_forget_the_last_episode():
    assert InDimLight(Echo()).sample_action({"image": np.uint8([250])})[0]["image"] == 150
    late = Late(Echo(), 2)
    assert [late.sample_action(step)[0] for step in range(5)] == [0, 0, 0, 1, 2]
    late.reset()
    assert late.sample_action(9)[0] == 9
