"""What a task takes its actions to mean, and so how it moves and holds still."""

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot.errors import DataError, ExportError
from tensor2robot.policies import RegressionPolicy
from tensor2robot.policies.guard import ActionBounds
from tensor2robot.predictors import views
from tensor2robot.specs import Description, Part
from tensor2robot.specs.description import Range
from tensor2robot.specs.inference import infer_parts
from tests.support.scenes import GOALS, demonstrate, look

STEPS = np.arange(40)


def wrap(angles, turn=2 * np.pi):
    return (angles + turn / 2) % turn - turn / 2


def test_targets_on_a_circle_are_no_changes():
    ways = [r * np.c_[np.cos(STEPS / 6), np.sin(STEPS / 6)] for r in (0.3, 0.4)]
    found = infer_parts([w[1:] for w in ways], [{"x": w[:-1]} for w in ways], Description())
    assert found == [Part(2, control="target", observation="x")]


@pytest.mark.parametrize(
    ("columns", "kinds"),
    [
        ((0.01 * (STEPS < 20), 0.005 * np.sin(STEPS)), ["vector"]),  # A keyboard's move.
        ((0.01 * np.sin(STEPS), 0.005 * (STEPS < 20)), ["vector"]),
        ((0.01 * np.sin(STEPS), STEPS > 20), ["vector", "binary"]),
        ((0.01 * np.sin(STEPS), 0.08 * (STEPS > 20)), ["vector", "binary"]),
    ],
)
def test_two_values_are_a_gripper_only_where_grippers_are(columns, kinds):
    found = infer_parts([np.stack(columns, 1)], [{}], Description())
    assert [part.kind for part in found] == kinds


def test_a_grippers_opening_beside_moves_is_a_target():
    action = np.c_[0.01 * np.sin(STEPS[:, None] + [0, 1, 2]), STEPS / 40]
    assert infer_parts([action], [{}], Description()) == [Part(3), Part(1, control="target")]


@pytest.mark.parametrize("turn", [2 * np.pi, 360])
def test_a_joint_that_goes_round_keeps_its_direction_at_the_wrap(turn):
    step = turn / 31
    ways = [wrap(step * (np.arange(41) + start), turn)[:, None] for start in (0, 1.6, 3.3)]
    task = t2r.teach([{"q": way[:-1], "action": way[1:]} for way in ways], verbose=False)
    for angle in np.linspace(-turn / 2, turn / 2, 40):
        move = RegressionPolicy(task).SelectAction({"q": [angle]})[0] - angle
        assert move == pytest.approx(step, rel=0.2), angle


def test_a_gripper_that_squeezes_something_is_not_held_at_its_width():
    parts = {"grip": [Part(1, "binary", control="target", observation="width")]}
    known = Description(parts=parts, ranges={"grip": Range([0], [0.08], [0.04])})
    bounds = ActionBounds(known, [("grip", 1)], 0.1)
    assert bounds.hold({"width": np.array([0.078])}, None) == 0.08
    assert bounds.hold({"width": np.array([0.03])}, None) is None
    assert bounds.hold({"width": np.array([0.03])}, np.zeros(1)) == 0


def test_a_strange_camera_is_named_and_holds_the_pose(reach, caplog):
    usual, hand = look([30, 20]), np.array([5.0, 5])
    for frame in (0 * usual, np.full_like(usual, 60), usual[..., ::-1]):
        policy = RegressionPolicy(reach)
        np.testing.assert_allclose(policy.SelectAction({"wrist": frame, "hand": hand}), hand)
        assert policy.status == "unsure"
        policy.SelectAction({"wrist": usual, "hand": hand})
        assert policy.status == "acting"
    assert "the camera 'wrist' is unlike the demonstrations" in caplog.text
    assert reach.predict({"wrist": look([30, 20], 0.75), "hand": hand})["novelty"] < 1


def test_recordings_of_ticks_in_two_orders_are_added_and_never_change_the_order(tmp_path):
    for name, order in ("ab", slice(None)), ("ba", slice(None, None, -1)):
        ticks = np.c_[10 * STEPS, 900 - STEPS**2 // 4][:, order] + ord(name[0])
        columns = {"q": list(name), "action": list(name)}
        with t2r.EpisodeWriter(tmp_path / name, description={"columns": columns}) as writer:
            writer.start_episode("turn")
            writer.add_steps({"q": ticks[:-1], "action": ticks[1:], "closed": STEPS[1:] > 9})
            writer.end_episode()
    path = tmp_path / "task.tflite"
    t2r.teach(tmp_path / "ab", path, verbose=False)
    task = t2r.teach(tmp_path / "ba", add_to=path, verbose=False)
    assert len(task.demonstrations) == 2
    assert task.drop(0).description.columns["q"] == ("a", "b")

    nameless = t2r.teach({"q": ticks[:-1], "action": ticks[1:]}, verbose=False)
    with pytest.raises(DataError, match="sets the order"):
        nameless.adapt_to_episodes([tmp_path / "ab", tmp_path / "ba"]).drop(0)

    path.write_bytes(damaged := b"?" + path.read_bytes()[:-9])
    with pytest.raises(ExportError, match="may hold demonstrations"):
        task.save(path)
    assert path.read_bytes() == damaged


@pytest.fixture(scope="module")
def reach():
    return t2r.teach(list(map(demonstrate, GOALS)), verbose=False)


def play(policy, see, steps=40, gain=0.5):
    hand, observations, statuses = np.zeros(2), [], []
    policy.reset()
    for _ in range(steps):
        observations.append({"wrist": see(hand), "hand": hand})
        hand = hand + gain * (policy.SelectAction(observations[-1]) - hand)
        statuses.append(policy.status)
    return observations, statuses


def test_a_frozen_camera_is_named_within_a_second_of_motion(reach, caplog):
    policy, goal = RegressionPolicy(reach, max_doubt=np.inf), np.array([30, 20])
    assert set(play(policy, lambda hand: look(goal - hand))[1]) == {"acting"}
    statuses = play(policy, lambda _: look(goal), gain=0.2)[1]
    assert statuses[10] == "acting" and set(statuses[30:]) == {"unsure"}
    assert "the camera 'wrist' has frozen" in caplog.text
    policy.drop_plan()
    policy.SelectAction({"wrist": look(goal), "hand": np.array([20.0, 15])})
    assert policy.status == "unsure"
    policy.SelectAction({"wrist": look([10, 5]), "hand": np.array([20.0, 15])})
    assert policy.status == "acting"


def test_lingering_where_little_is_known_is_unsure_until_runs_show_it_to_be_usual(reach, caplog):
    policy = RegressionPolicy(reach)
    stuck, statuses = play(policy, lambda _: look([0, -55]), gain=0)
    assert policy.novelty < 1 and (statuses[0], statuses[-1]) == ("acting", "unsure")
    assert "it lingers where no demonstration went" in caplog.text
    policy.drop_plan()
    assert policy.doubt == 0
    policy.calibrate([stuck])
    assert set(play(policy, lambda _: look([0, -55]), gain=0)[1]) == {"acting"}


def test_each_fault_of_a_camera_is_novel_and_other_light_is_not():
    random = np.random.default_rng(0)
    scenes = {key: random.uniform(40, 200, (4, 4, 3)).repeat(6, 0).repeat(6, 1) for key in "ab"}
    frames = {k: np.uint8(v + random.normal(0, 4, (20, 24, 24, 3))) for k, v in scenes.items()}
    known, usual = views.measure_views(frames, np.zeros(20)), frames["a"][:1]

    def score(frame):
        return views.score_views(known, {"a": frame, "b": frames["b"][:1]}, np.zeros(1))["novelty"]

    for frame in usual[:, ::-1], usual[:, ::-1, ::-1], usual[..., ::-1], frames["b"][:1]:
        assert score(frame) > 1
    for light in 0.75, 1.25, [1.15, 1, 0.85]:
        assert score(np.uint8(np.minimum(usual * light, 255))) == 0
