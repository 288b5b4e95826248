import json
import struct
import zlib

import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.bin import t2r
from tensor2robot.specs.description import Part
from tests.data.importers.sources import RED, Bag, encoded, imported, pixels, write_bag

PNG = ("--image_format", "png")


def columns(folder):
    return json.loads((folder / "t2r_dataset.json").read_text())["columns"]


@pytest.mark.parametrize("storage", ["bag", "sqlite3", "mcap"])
def test_by_default_each_frame_of_the_camera_is_a_step(tmp_path, storage):
    (episode,) = imported("rosbag", write_bag(tmp_path / "pour/a", storage), tmp_path / "out", *PNG)
    assert episode.task == "pour"
    np.testing.assert_array_equal(episode.steps["camera"], [pixels(seed=n) for n in range(5)])
    np.testing.assert_allclose(episode.steps["joint_states/position"][:, 0], np.arange(5) / 5)


@pytest.mark.parametrize("flags", [("--fps", 7), ("--fps", 40), (), ("--clock", "b")])
def test_a_step_has_the_latest_message_and_never_a_later_one(tmp_path, flags):
    bag, rng = Bag(), np.random.default_rng(0)
    times = {topic: np.cumsum(rng.uniform(0.01, 0.2, 25)).round(6) for topic in "ab"}
    for topic, own in times.items():
        for time in own:
            bag.add(f"/{topic}", time, "std_msgs/Float64", data=time)
    (episode,) = imported(
        "rosbag", bag.write(tmp_path / "a"), tmp_path / "out", "--exact_floats", *flags
    )
    now = episode.steps["timestamp"] + max(own[0] for own in times.values())
    for topic, own in times.items():
        assert episode.steps[topic].tolist() == [own[own <= time + 1e-10].max() for time in now]
    if "--fps" in flags:
        np.testing.assert_allclose(np.diff(now), 1 / flags[1], atol=1e-8)


def test_joints_go_by_name_whatever_their_order_or_publisher(tmp_path):
    bag = Bag()
    bag.add_joints(0.0, joint10=10, joint2=2)
    bag.add_joints(0.0, finger=0.5)
    bag.add_joints(0.1, joint2=3, joint10=11)
    bag.add_joints(0.2, finger=0.25)
    (episode,) = imported("rosbag", bag.write(tmp_path / "a"), tmp_path / "out", "--fps", 10)
    assert episode.steps["joint_states/position"].tolist() == [
        [0.5, 2, 10],
        [0.5, 3, 11],
        [0.25, 3, 11],
    ]
    assert columns(tmp_path / "out") == {"joint_states/position": ["finger", "joint2", "joint10"]}


def test_bags_of_other_joints_are_not_mixed(tmp_path, capsys):
    for joint in ("left", "right"):
        bag = Bag()
        bag.add_joints(0, **{joint: 1})
        bag.write(tmp_path / "bags" / joint)
    assert (
        t2r.run(["import", "rosbag", str(tmp_path / "bags"), "--out", str(tmp_path / "out")]) == 1
    )
    assert "to have the columns ['left'], found ['right']" in capsys.readouterr().err


def test_every_image_encoding_gives_its_true_values(tmp_path):
    bag, colour = Bag("mcap"), pixels()
    depth, inverse = colour[..., :1].astype(np.uint16) * 200, np.full((12, 16), 50, np.uint16)
    opaque, metres = np.full((12, 16, 1), 255, np.uint8), depth / np.float32(1000)
    raw = {
        "rgb8": (colour, colour),
        "bgr8": (colour[..., ::-1], colour),
        "rgba8": (np.dstack([colour, opaque]), colour),
        "bgra8": (np.dstack([colour[..., ::-1], opaque]), colour),
        "mono8": (colour[..., :1], colour[..., :1]),
        "bayer_rggb8": (colour[..., :1], colour[..., :1]),
        "mono16": (depth.astype(">u2"), depth),
        "16UC1": (depth, depth),
        "32FC1": (metres.astype(">f4"), metres),
        "yuv422": (
            np.tile(np.uint8([[90, 81], [240, 81]]), (12, 8, 1)),
            np.tile([254, 0, 0], (12, 16, 1)),
        ),
    }
    header = struct.pack("<iff", 0, 100, 10)
    compressed = {
        "png": (encoded(colour), colour),
        "bgr8; png compressed bgr8": (encoded(colour), colour),
        "rgb8; png compressed rgb8": (encoded(colour[..., ::-1].copy()), colour),
        "16UC1; compressedDepth png": (header + encoded(depth[..., 0]), depth),
        "32FC1; compressedDepth": (header + encoded(inverse), np.full((12, 16, 1), 2.5)),
    }
    for encoding, (array, _) in raw.items():
        bag.add_image(f"/{encoding}", 0, array, encoding, padding=6)
    for words, (content, _) in compressed.items():
        bag.add_compressed(f"/{words}", 0, content, words)
    (episode,) = imported("rosbag", bag.write(tmp_path / "a"), tmp_path / "out", *PNG)
    for key, (_, expected) in (raw | compressed).items():
        np.testing.assert_array_equal(episode.steps[key][0], expected, key)


@pytest.mark.parametrize("storage", ["bag", "mcap"])
def test_poses_clouds_and_custom_messages_become_named_vectors(tmp_path, storage):
    bag = Bag(storage, Grip="float32 width\nbool closed\nstring mode\ngeometry_msgs/Wrench load")
    for time, sign in ((0.0, 1), (0.1, -1)):
        vector = bag.make("geometry_msgs/Vector3", x=1.0, y=2.0, z=3.0)
        turn = bag.make("geometry_msgs/Quaternion", x=0.0, y=0.6 * sign, z=0.0, w=0.8 * sign)
        place = bag.make("geometry_msgs/Point", x=time, y=0.0, z=0.5)
        pose = bag.make("geometry_msgs/Pose", position=place, orientation=turn)
        load = bag.make("geometry_msgs/Wrench", force=vector, torque=vector)
        bag.add("/hand", time, "geometry_msgs/PoseStamped", pose=pose)
        bag.add("/grip", time, "lab/Grip", width=0.25, closed=True, mode="soft", load=load)
        axes = [
            bag.make("sensor_msgs/PointField", name=n, offset=4 * i, datatype=7, count=1)
            for i, n in enumerate("xyz")
        ]
        sizes = {"height": 1, "width": 2, "point_step": 16, "row_step": 32, "is_dense": True}
        points = np.arange(8, dtype="<f4").view(np.uint8)
        bag.add(
            "/cloud",
            time,
            "sensor_msgs/PointCloud2",
            fields=axes,
            data=points,
            is_bigendian=False,
            **sizes,
        )
    source, out = bag.write(tmp_path / "a"), tmp_path / "out"
    (episode,) = imported(
        "rosbag", source, out, "--delta_action", "/hand", "--task_key", "grip/mode"
    )
    assert episode.task == "soft" and episode.steps["grip/closed"].tolist() == [True]
    assert episode.steps["grip/load"].tolist() == [[1, 2, 3, 1, 2, 3]]
    assert episode.steps["cloud"].tolist() == [[[0, 1, 2], [4, 5, 6]]]
    np.testing.assert_allclose(episode.steps["action"], [[0.1, 0, 0, 0, 0, 0, 1]], atol=1e-7)
    assert columns(out)["hand"][2:4] == ["position.z", "orientation.x"]


def test_gaps_late_topics_and_unknown_encodings_are_reported(tmp_path, capsys):
    bag = Bag()
    for step in [*range(10), *range(20, 40)]:
        bag.add_joints(step / 10, elbow=step)
    bag.add("/done", 3.5, "std_msgs/Bool", data=True)
    bag.add_image("/odd", 0, RED, "nv99")
    source = bag.write(tmp_path / "a")
    pieces = imported("rosbag", source, tmp_path / "cut", "--fps", 10)
    elbows = [piece.steps["joint_states/position"][:, 0].tolist() for piece in pieces]
    assert elbows == [[*range(10), 9], list(range(20, 40))]
    (episode,) = imported("rosbag", source, tmp_path / "out", "--fps", 10, "--max_gap", 2)
    assert episode.steps["joint_states/position"][8:22, 0].tolist() == [8, *[9] * 11, 20, 21]
    said = capsys.readouterr().err
    assert "a gap in /joint_states of 1.10 s, at 0.90 s" in said
    assert "no done (it begins late" in said and "unknown encoding 'nv99'" in said
    (late,) = imported("rosbag", source, tmp_path / "late", "--topics", "/done", "joint_states")
    assert late.steps["joint_states/position"][:, 0].tolist() == [35, 36, 37, 38, 39]


def test_split_bags_are_one_episode_and_separate_recordings_are_not(tmp_path, capsys):
    for name, start in {"run_0": 0, "run_1": 1, "run_2": 30}.items():
        write_bag(tmp_path / "bags" / name, start=start)
    (tmp_path / "bags/run_3.bag").write_bytes((tmp_path / "bags/run_2.bag").read_bytes()[:4200])
    episodes = imported("rosbag", tmp_path / "bags", tmp_path / "out")
    assert [len(episode.steps["camera"]) for episode in episodes] == [10, 5]
    assert "left out whole (expected a whole bag" in capsys.readouterr().err
    assert len(imported("rosbag", tmp_path / "bags", tmp_path / "apart", "--no-join_splits")) == 3


def test_a_folder_is_read_by_its_files_and_not_by_its_metadata(tmp_path, capsys):
    source = write_bag(tmp_path / "a", "sqlite3")
    metadata = source / "metadata.yaml"
    text = metadata.read_text()
    stale = text.replace("message_count: 15", "message_count: 16").replace("/camera", "/old")
    metadata.write_text(stale)
    (source / "more.db3").write_bytes(b"")
    assert len(imported("rosbag", source, tmp_path / "out")[0].steps["camera"]) == 5
    said = capsys.readouterr().err
    assert "15 messages, where metadata.yaml says 16" in said and "does not list" in said
    metadata.write_text("")
    assert len(imported("rosbag", source, tmp_path / "killed")[0].steps["camera"]) == 5


def test_each_point_of_a_trajectory_is_the_command_in_its_turn(tmp_path):
    bag, none = Bag(), np.zeros(0)

    def point(value, seconds):
        wait = bag.make("builtin_interfaces/Duration", sec=0, nanosec=round(seconds * 1e9))
        rest = {"velocities": none, "accelerations": none, "effort": none, "time_from_start": wait}
        return bag.make("trajectory_msgs/JointTrajectoryPoint", positions=np.full(1, value), **rest)

    plans = {0: [(1.0, 0.1)], 0.2: [(2.0, 0.1), (3.0, 0.3), (9.0, 0.9)], 0.4: [(4.0, 0.1)]}
    for time, plan in plans.items():
        points = [point(*pair) for pair in plan]
        bag.add("/plan", time, "trajectory_msgs/JointTrajectory", joint_names=["b"], points=points)
    for step in range(7):
        bag.add_joints(step / 10, a=0, b=step)
    (episode,) = imported("rosbag", bag.write(tmp_path / "a"), tmp_path / "out", "--fps", 10)
    assert episode.steps["plan/positions"][:, 0].tolist() == [1, 1, 2, 3, 4, 4, 4]
    target = Part(1, control="target", observation="joint_states/position", start=1)
    assert data.read_description(tmp_path / "out").parts["plan/positions"] == (target,)


def test_an_open_colour_order_is_kept_unless_the_user_says(tmp_path, capsys):
    bag = Bag()
    bag.add_image("/camera", 0, RED, "8UC3")
    source = bag.write(tmp_path / "a")
    for name, flags, expected in (("b", [], RED), ("c", ["--swap_red_blue"], RED[..., ::-1])):
        (episode,) = imported("rosbag", source, tmp_path / name, *PNG, *flags)
        np.testing.assert_array_equal(episode.steps["camera"][0], expected)
    assert "camera is 8UC3" in capsys.readouterr().err


@pytest.mark.parametrize("storage", ["bag", "mcap"])
def test_a_killed_recorders_bag_is_read_as_far_as_it_is_whole(tmp_path, storage, capsys):
    bag = Bag(storage)
    for step in range(400):
        bag.add_joints(step / 10, elbow=step)
    source = bag.write(tmp_path / "a")
    file = source if source.is_file() else next(source.glob("*.mcap"))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    (episode,) = imported("rosbag", source, tmp_path / "out")
    elbows = episode.steps["joint_states/position"][:, 0].tolist()
    assert 200 < len(elbows) < 400 and elbows == list(range(len(elbows)))
    assert "read as far as it is whole" in capsys.readouterr().err


@pytest.mark.parametrize("compression", ["", "lz4"])
def test_mcap_may_hold_messages_of_ros_1(tmp_path, compression):
    def sized(content, width=4):
        return len(content).to_bytes(width, "little") + content

    def record(code, *parts):
        return bytes([code]) + sized(b"".join(parts), 8)

    inner = record(3, b"\1\0", *map(sized, (b"std_msgs/Float64", b"ros1msg", b"float64 data")))
    inner += record(4, b"\1\0\1\0", *map(sized, (b"/value", b"ros1", b"")))
    for n in range(1, 6):
        inner += record(5, struct.pack("<HIQQd", 1, n, n * 10**8, n * 10**8, n))
    packed = pytest.importorskip("lz4.frame").compress(inner) if compression else inner
    sizes = struct.pack("<QQQI", 0, 0, len(inner), zlib.crc32(inner))
    chunk = record(6, sizes, sized(compression.encode()), sized(packed, 8))
    magic, header = b"\x89MCAP0\r\n", record(1, sized(b"ros1"), sized(b""))
    (tmp_path / "a.mcap").write_bytes(magic + header + chunk + record(2, bytes(20)) + magic)
    (episode,) = imported("rosbag", tmp_path / "a.mcap", tmp_path / "out")
    assert episode.steps["value"].tolist() == [1, 2, 3, 4, 5]


def test_bags_of_other_rates_are_refused_with_the_flag_that_resamples(tmp_path, capsys):
    for rate in (10, 30):
        bag = Bag()
        for step in range(rate):
            bag.add_joints(step / rate, elbow=step)
        bag.write(tmp_path / "bags" / f"at {rate} Hz")
    command = ["import", "rosbag", str(tmp_path / "bags"), "--out", str(tmp_path / "out")]
    assert t2r.run(command) == 1 and "Give --fps" in capsys.readouterr().err
    assert t2r.run([*command, "--fps", "10"]) == 0
