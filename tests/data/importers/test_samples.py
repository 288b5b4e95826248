"""Recordings that other people made import to the values that their notes give."""

import itertools

import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.data.importers import Episode, import_episodes
from tensor2robot.data.importers.formats import zarr as zarr_format
from tests.data.importers.sources import imported

JOINTS = "j2n6s300_driver/out/joint_state/position"


def test_robosuite(samples, tmp_path):
    pytest.importorskip("h5py")
    (episode,) = imported("hdf5", samples / "robosuite/demo.hdf5", tmp_path)
    shapes = {key: values.shape for key, values in episode.steps.items()}
    assert shapes == {"actions": (174, 6), "states": (174, 15), "joint_torques": (174, 7)}
    assert episode.steps["actions"][:, 0].sum() == pytest.approx(-8.64, abs=1e-4)


@pytest.mark.slow
def test_push_t(samples, tmp_path):
    zarr = pytest.importorskip("zarr")
    store = samples / "pusht/pusht_cchi_v7_replay.zarr"
    steps = [e.steps for e in imported("zarr", store, tmp_path / "all", "--exclude", "img")]
    joined = {key: np.concatenate([episode[key] for episode in steps]) for key in steps[0]}
    assert len(steps) == 206 and joined["action"][:, 0].sum(dtype=float) == 5_854_347
    shapes = [joined[key].shape for key in ("action", "state", "keypoint")]
    assert shapes == [(25_650, 2), (25_650, 5), (25_650, 9, 2)]

    def first_two(path):
        return itertools.islice(zarr_format.read_episodes(path), 2)

    import_episodes(first_two, store, tmp_path / "part", image_format="png")
    frames = np.concatenate([e.steps["img"] for e in data.load_episodes(tmp_path / "part")])
    assert frames.dtype == np.uint8 and frames.shape[1:] == (96, 96, 3)
    np.testing.assert_array_equal(
        frames, zarr.open(str(store), mode="r")["data/img"][: len(frames)]
    )


@pytest.mark.slow
def test_kinova_bags_of_ros_1(samples, tmp_path):
    pytest.importorskip("rosbags")
    episodes = imported("rosbag", samples / "ros1_kinova", tmp_path)
    assert [episode.task for episode in episodes] == ["cut_1"] * 5 + ["cut_5"] * 5
    steps = episodes[0].steps
    assert len(steps[JOINTS]) == 231
    assert steps[JOINTS][0, :2] == pytest.approx([4.337077, 3.367952], abs=1e-6)
    assert steps["j2n6s300_driver/in/cartesian_velocity"].shape == (231, 6)
    assert steps["j2n6s300_driver/out/tool_pose"].shape == (231, 7)


def test_a_turtlebot_bag_with_no_definitions(samples, tmp_path, capsys):
    pytest.importorskip("rosbags")
    source = samples / "ros2_turtlebot"
    (episode,) = imported("rosbag", source, tmp_path / "all")
    assert episode.steps["cmd_vel"].shape[1:] == (6,)
    said = capsys.readouterr().err
    assert "no joint_states/effort (it is empty)" in said
    assert "no usable definition of gazebo_msgs/msg/PerformanceMetrics" in said
    for topic, count in {"joint_states": 598, "cmd_vel": 101}.items():
        (alone,) = imported("rosbag", source, tmp_path / topic, "--topics", topic)
        assert len(alone.steps["timestamp"]) == count


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_text_messages_whose_metadata_differs_from_their_file(samples, tmp_path, storage):
    pytest.importorskip("rosbags")
    source = samples / "ros2_talker" / storage
    (episode,) = imported("rosbag", source, tmp_path / "topic")
    said = [f"Hello, world! {number}".encode() for number in range(10)]
    assert episode.steps["topic"].tolist() == said
    (log,) = imported("rosbag", source, tmp_path / "log", "--topics", "/rosout")
    assert log.steps["rosout/msg"].tolist() == [b"Publishing: '%s'" % text for text in said]


@pytest.mark.slow
def test_nine_tasks_in_arrays_get_actions_from_their_quaternions(samples, tmp_path):
    def read(folder):
        for path in sorted(folder.glob("*.npy")):
            yield from (Episode({"pose": poses}, path.stem) for poses in np.load(path))

    source = samples / "robotasks9/pos_ori"
    assert import_episodes(read, source, tmp_path / "poses") == 81
    poses = np.stack(
        [e.steps["pose"] for e in data.load_episodes(tmp_path / "poses", task="openbox")]
    )
    assert poses.shape == (9, 1000, 7)
    assert poses[..., 0].sum(dtype=float) == pytest.approx(403_928.66, abs=0.05)

    actions = {"key": "pose", "quaternions": [3], "quaternion_order": "wxyz"}
    import_episodes(read, source, tmp_path / "moves", actions=actions)
    moves = np.stack([e.steps["action"] for e in data.load_episodes(tmp_path / "moves")])
    assert moves.shape == (81, 999, 7) and moves[..., 3].min() > 0.9
