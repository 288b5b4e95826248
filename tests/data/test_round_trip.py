"""Whatever the writer takes comes back, and the robot's reader agrees with training's."""

import concurrent.futures
import os
import subprocess

import gin
import numpy as np
import pytest

from tensor2robot import data
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.array_spec import ArraySpec
from tests.data.recording import record

KEYS = ["x", "x_length", "x/y", "joint:0", "self", "keys", "steps", "größe 1", "a,b[0]", "_", "0"]
DTYPES = ["bool", "i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", ">f8", "f8", "text"]
SHAPES = [(), (1,), (3,), (0,), (2, 0), (2, 3), (1, 2, 2), (8, 9), (8, 9, 3)]


def both_ways(path, specs=None):
    """The episodes' steps, once it is sure that NumPy and TensorFlow read the same."""
    loaded = [episode.steps for episode in data.load_episodes(path, specs)]
    for ours, theirs in zip(
        loaded, data.read_episodes(path, specs).as_numpy_iterator(), strict=True
    ):
        assert list(ours) == [key for key in theirs if key != "task"]
        for key, array in ours.items():
            assert (array.dtype, array.shape) == (theirs[key].dtype, theirs[key].shape), key
            np.testing.assert_array_equal(array, theirs[key], key)
    return loaded


def random_steps(random, count, dtype, shape):
    size = count * int(np.prod(shape))
    if dtype == "text":
        values = np.array([random.bytes(5)[: n % 5] + b"\0" * (n % 2) for n in range(size)], object)
    elif dtype == "bool":
        values = random.random(size) < 0.5
    else:  # Any bits at all: the extremes, NaN and infinity.
        values = random.integers(256, size=size * np.dtype(dtype).itemsize, dtype="u1").view(dtype)
    return values.reshape(count, *shape)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("seed", range(40))
def test_any_keys_dtypes_and_shapes_come_back_exactly(tmp_path, seed):
    random = np.random.default_rng(seed)
    kinds = {key: (random.choice(DTYPES), SHAPES[random.integers(len(SHAPES))]) for key in KEYS}
    episodes = [{k: random_steps(random, n, *kind) for k, kind in kinds.items()} for n in (3, 1)]
    with data.EpisodeWriter(tmp_path, image_format="png", exact_floats=True) as writer:
        for episode in episodes:
            writer.start_episode()
            writer.add_step({key: steps[0, ...] for key, steps in episode.items()})
            writer.add_steps({key: steps[1:] for key, steps in episode.items()})
            writer.end_episode()
    read = both_ways(tmp_path) if seed < 3 else [e.steps for e in data.load_episodes(tmp_path)]
    for found, written in zip(read, episodes, strict=True):
        assert set(found) == set(written)
        for key, steps in written.items():
            is_grey = steps.dtype.kind == "u" and steps.itemsize < 4 and steps.shape[1:] == (8, 9)
            assert found[key].shape == steps.shape + (1,) * is_grey
            np.testing.assert_array_equal(found[key].reshape(steps.shape), steps, key)


@pytest.mark.both_engines
def test_padding_pictures_and_absent_values_are_the_same_on_the_robot(tmp_path):
    noise = np.random.default_rng(0).integers(2**16, size=(2, 24, 32, 3), dtype=np.uint16)
    colour = (noise >> 8).astype(np.uint8)
    specs = {
        "camera": ArraySpec((24, 32, 3), "uint8", data_format="jpeg", is_optional=True),
        "deep": ArraySpec((24, 32, 3), "uint16", data_format="png"),
        "points": {"shape": [None, 2]},
        "words": {"shape": [None], "dtype": "string"},
        "force": {"shape": [2], "dtype": "float64", "is_optional": True},
    }
    first = {"camera": colour[0], "deep": noise[0], "points": [], "words": ["a", "b"]}
    second = {"deep": noise[1], "points": [[1, 2]], "words": [], "force": [0.1, 1e300]}
    record(tmp_path, [first, second], step_spec=specs)
    (steps,) = both_ways(tmp_path, specs)
    np.testing.assert_array_equal(steps["deep"], noise)
    assert steps["camera"][0].any() and not steps["camera"][1].any()
    assert steps["points"].tolist() == [[[0, 0]], [[1, 2]]]
    assert steps["words"].tolist() == [[b"a", b"b"], [b"", b""]]
    assert steps["force"].tolist() == [[0, 0], [0.1, 1e300]]
    grey = {
        "camera": ArraySpec((24, 32, 1), "float32", data_format="jpeg", is_optional=True),
        "deep": ArraySpec((24, 32, 1), "uint16", data_format="png"),
    }
    assert 0 < both_ways(tmp_path, grey)[0]["camera"].max() <= 1


@pytest.mark.parametrize("times", [[0.0, 1767225600.25, 0.1], [3e6 + n / 30 for n in range(4)]])
def test_floats_that_float32_would_move_are_kept_whole(tmp_path, times):
    record(tmp_path, [{"t": t, "q": 0.1} for t in times])
    (episode,) = data.load_episodes(tmp_path)
    assert episode.steps["t"].tolist() == times
    assert episode.steps["q"].dtype == np.float32


def test_a_value_that_float32_would_move_is_refused_unless_that_was_declared(tmp_path, caplog):
    with pytest.raises(DataError, match="'t' is stored as float32, which would move a value by"):
        record(tmp_path / "a", [{"t": 0.0}], [{"t": 1767225600.25}])
    writer = data.RecordWriter(tmp_path / "b", {"t": ArraySpec((), "float64")})
    with writer, pytest.raises(DataError, match="data_format='raw'"):
        writer.write({"t": 1767225600.25})
    record(tmp_path / "c", [{"t": 1767225600.25}] * 3, step_spec={"t": ArraySpec((), "float32")})
    assert caplog.text.count("'t' is declared as float32") == 1


@pytest.mark.parametrize("step", [{"x": np.ones(100)}, {"x": np.eye(16, dtype=np.uint8)}])
def test_an_episode_is_refused_at_the_step_that_would_make_it_unreadable(tmp_path, step):
    gin.bind_parameter("DataLimits.max_record_bytes", 20_000)
    with data.EpisodeWriter(tmp_path) as writer:
        writer.start_episode()
        with pytest.raises(DataError, match="at most 20,000 bytes"):
            for count in range(1000):  # noqa: B007
                writer.add_step(step)
        assert 19_000 < os.path.getsize(writer.end_episode()) < 20_016
    assert [len(episode.steps["x"]) for episode in data.load_episodes(tmp_path)] == [count]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"x": [[1, 2], [3]]}, "rows of different lengths"),
        ({"x": ["a", 1]}, "found int and str"),
        ({"x": 2**70}, "64-bit numbers"),
        ({"x": 1j}, "cannot hold complex128"),
        ({"a/b": 1, "a": {"b": 2}}, "Two values have the path 'a/b'"),
        ({"": 1}, "none empty"),
        ({"x": np.zeros((8, 70_000), np.uint8)}, "sides to be 1 to 65,500"),
    ],
)
def test_what_no_record_can_hold_is_refused_by_add_step(tmp_path, step, words):
    with data.EpisodeWriter(tmp_path) as writer:
        writer.start_episode()
        with pytest.raises(ValueError, match=words):
            writer.add_step(step)
        writer.add_step({"n": 1})
        writer.end_episode()
    assert [list(episode.steps) for episode in data.load_episodes(tmp_path)] == [["n"]]


def test_a_quality_given_as_a_fraction_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="such as 95"):
        data.EpisodeWriter(tmp_path, jpeg_quality=0.95)


def test_of_two_writers_on_a_new_folder_the_first_to_finish_sets_the_specs(tmp_path):
    with data.EpisodeWriter(tmp_path) as first, data.EpisodeWriter(tmp_path) as second:
        for writer, shape in ((first, (2, 3)), (second, (3, 2))):
            writer.start_episode()
            writer.add_step({"x": np.zeros(shape)})
        first.end_episode()
        for _ in range(2):
            with pytest.raises(DataError, match="cannot join them"):
                second.end_episode()
    assert [episode.steps["x"].shape for episode in data.load_episodes(tmp_path)] == [(1, 2, 3)]


def test_writers_side_by_side_lose_no_episode(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: record(tmp_path, [{"n": n}], [{"n": -n}]), range(1, 5)))
    found = sorted(episode.steps["n"].item() for episode in data.load_episodes(tmp_path))
    assert found == [-4, -3, -2, -1, 1, 2, 3, 4]


def test_a_spec_may_regroup_axes_but_not_scramble_them(tmp_path):
    record(tmp_path, [{"x": np.arange(24).reshape(2, 3, 4)}])
    (episode,) = data.load_episodes(tmp_path, {"x": ArraySpec((6, 4), int)})
    assert episode.steps["x"][0, 1].tolist() == [4, 5, 6, 7]
    for read in (data.load_episodes, data.read_dataset):
        with pytest.raises(DataError, match=r"found int64\[2,3,4\].*scramble"):
            read(tmp_path, {"x": ArraySpec((3, 4, 2), int)})


def test_every_folder_has_a_say_in_the_specs(tmp_path):
    days = [
        record(tmp_path / "1", [{"n": np.uint8(1), "x": np.zeros((2, 3))}]),
        record(tmp_path / "2", [{"n": 300, "x": np.zeros((3, 2)), "force": 3.0}]),
    ]
    with pytest.raises(DataError, match=r"float32\[2,3\] in .*1 and float32\[3,2\] in .*2"):
        data.load_episodes(days)
    specs = {"n": ArraySpec((), int), "force": ArraySpec((), "float32", is_optional=True)}
    found = [{k: v.item() for k, v in steps.items()} for steps in both_ways(days, specs)]
    assert found == [{"force": 0, "n": 1}, {"force": 3, "n": 300}]


def test_one_task_is_picked_by_name(tmp_path):
    record(tmp_path, [{"n": 1}], task="café".encode("latin1"))
    record(tmp_path, [{"n": 2}], task="open")
    assert [episode.task for episode in data.load_episodes(tmp_path)] == ["caf\\xe9", "open"]
    (episode,) = data.load_episodes(tmp_path, task="open")
    assert episode.source == f"{tmp_path / 'episode-000001.tfrecord'}, record 0"
    with pytest.raises(DataError, match="Did you mean 'open'"):
        list(data.load_episodes(tmp_path, task="opne"))


def test_a_damaged_episode_is_named_and_can_be_skipped(tmp_path, caplog):
    path = record(tmp_path, [{"n": 1}], [{"n": 2}]) / "episode-000000.tfrecord"
    path.write_bytes(path.read_bytes().replace(b"task", b"tusk"))
    with pytest.raises(DataError, match=r"000000\.tfrecord, record 0: corrupt: its data"):
        list(data.load_episodes(tmp_path))
    assert [e.steps["n"].item() for e in data.load_episodes(tmp_path, skip_bad_records=True)] == [2]
    assert "Skipped 1 bad" in caplog.text


ON_THE_ROBOT = """
import importlib.util, sys
import numpy as np
import tensor2robot as t2r
assert importlib.util.find_spec("tensorflow") is None
with t2r.EpisodeWriter(sys.argv[1]) as writer:
    writer.start_episode("wipe")
    writer.add_step({"camera": np.full((16, 16, 3), 200, np.uint8), "joints": [0.5, 2.0]})
    writer.end_episode()
(episode,) = t2r.read_episodes(sys.argv[1])
print(episode.task, episode.camera.mean(), episode.joints.tolist())
"""


def test_a_robot_records_and_reads_with_no_tensorflow(tmp_path):
    if not os.path.exists(python := os.environ.get("T2R_ROBOT_PYTHON", "")):
        pytest.skip("T2R_ROBOT_PYTHON names no Python")
    printed = subprocess.check_output([python, "-c", ON_THE_ROBOT, tmp_path], text=True)
    assert printed == "b'wipe' 200.0 [[0.5, 2.0]]\n"
    assert both_ways(tmp_path)[0]["joints"].tolist() == [[0.5, 2.0]]
