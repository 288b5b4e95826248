import numpy as np
import pytest

from tensor2robot.data.importers import Episode, with_actions
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.description import Part


def actions(poses, kind, **options):
    return with_actions(Episode({"pose": np.array(poses)}), "pose", kind, **options).steps["action"]


def rotate(xyzw, vector):
    turn = np.cross(xyzw[:, :3], vector) + xyzw[:, 3:] * vector
    return vector + 2 * np.cross(xyzw[:, :3], turn)


def test_an_angle_goes_the_short_way_round_and_a_gripper_stays_absolute():
    poses, options = [[0, 3.1, 0], [7, -3.1, 1], [8, -3.0, 1]], {"angles": [1], "absolute": [-1]}
    step = 2 * np.pi - 6.2
    np.testing.assert_allclose(actions(poses, "delta", **options), [[7, step, 1], [1, 0.1, 1]])
    np.testing.assert_allclose(actions(poses, "next", **options), [[7, 3.1 + step, 1], [8, -3, 1]])


@pytest.mark.parametrize(
    "poses",
    [
        [[0, 3.1], [0, -3.1]],
        [[6.27], [0.02]],
        [[179.0], [-178.0]],
        [[1.0], [359.0]],
        [[0.6, 0, 0.8, 0], [-0.6, 0, -0.8, 0]],
        [[1.8, 1.8, 1.8], [-1.8, -1.8, -1.8]],
    ],
)
def test_a_wrap_that_was_not_named_is_refused(poses):
    with pytest.raises(DataError, match="Name them with --angles, --rotation_vectors"):
        actions(poses, "delta")
    columns = range(len(poses[0]))
    np.testing.assert_allclose(actions(poses, "delta", linear=columns), np.diff(poses, axis=0))


def test_degrees_are_never_taken_for_radians():
    poses = [[340.0], [355], [10]]
    with pytest.raises(DataError, match="--angle_unit deg"):
        actions(poses, "delta", angles=[0])
    assert actions(poses, "delta", angles=[0], angle_unit="deg").tolist() == [[15], [15]]
    assert actions(poses, "next", angles=[0], angle_unit="deg").tolist() == [[355], [370]]


def test_a_rotation_vectors_change_turns_the_present_pose_into_the_next():
    def to_xyzw(vectors):
        angles = np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.hstack([vectors / angles * np.sin(angles / 2), np.cos(angles / 2)])

    vectors = np.random.default_rng(0).uniform(-2, 2, (20, 3))
    pointing = rotate(to_xyzw(vectors), np.array([0.3, -0.5, 0.8]))
    delta, following = (actions(vectors, kind, rotation_vectors=[0]) for kind in ("delta", "next"))
    np.testing.assert_allclose(rotate(to_xyzw(delta), pointing[:-1]), pointing[1:])
    np.testing.assert_allclose(rotate(to_xyzw(following), np.array([0.3, -0.5, 0.8])), pointing[1:])
    assert np.linalg.norm(delta, axis=1).max() <= np.pi
    flip = [[0, 3.1, 0], [0, -3.1, 0]]
    np.testing.assert_allclose(
        actions(flip, "next", rotation_vectors=[0]), [[0, 2 * np.pi - 3.1, 0]]
    )


def test_an_action_that_was_made_says_what_it_means():
    episode = with_actions(Episode({"pose": np.zeros((2, 5))}), "pose", angles=[2, 3], absolute=[4])
    assert episode.parts["pose"] == [Part(2), Part(2, "angle"), Part(1)]
    assert episode.parts["action"] == [
        Part(2, control="change", observation="pose"),
        Part(2, "angle", control="change", observation="pose", start=2),
        Part(1, control="target", observation="pose", start=4),
    ]


@pytest.mark.parametrize("order", ["xyzw", "wxyz"])
def test_a_quaternions_change_turns_the_present_pose_into_the_next(order):
    xyzw = np.random.default_rng(0).normal(size=(20, 4))
    xyzw /= np.linalg.norm(xyzw, axis=1, keepdims=True)
    shift, options = int(order == "wxyz"), {"quaternions": [0], "quaternion_order": order}
    delta, following = (
        np.roll(actions(np.roll(xyzw, shift, 1), kind, **options), -shift, 1)
        for kind in ("delta", "next")
    )
    pointing = rotate(xyzw, np.array([0.3, -0.5, 0.8]))
    np.testing.assert_allclose(rotate(delta, pointing[:-1]), pointing[1:])
    np.testing.assert_allclose(np.abs(following), np.abs(xyzw[1:]))
    assert delta[:, 3].min() >= 0 and np.sum(following * xyzw[:-1], 1).min() >= 0


def test_the_last_step_leaves_every_stream():
    episode = with_actions(Episode({"pose": np.arange(3.0), "frames": iter("abc")}), "pose", "next")
    assert list(episode.steps["frames"]) == ["a", "b"]
    assert episode.steps["pose"].tolist() == [0, 1] and episode.steps["action"].tolist() == [
        [1],
        [2],
    ]


def test_quaternions_are_never_guessed():
    with pytest.raises(ConfigError, match="quaternion_order"):
        actions(np.eye(4), "delta", quaternions=[0])
    with pytest.raises(DataError, match="length 1, found 2"):
        actions(np.ones((2, 4)), "delta", quaternions=[0], quaternion_order="xyzw")
    with pytest.raises(ConfigError, match="columns below 4"):
        actions(np.eye(4), "delta", quaternions=[1], quaternion_order="xyzw")
