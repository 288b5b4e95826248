import codecs
import json
import signal
import subprocess
import sys
import types
import zlib

import numpy as np
import pytest
import tensorflow as tf

from tensor2robot import data
from tensor2robot.data.arrays import is_episodic
from tensor2robot.errors import DataError, SpecError
from tensor2robot.preprocessors import NoOpPreprocessor
from tensor2robot.specs import EpisodeWindow
from tensor2robot.specs import ExtendedTensorSpec as Spec
from tests.data.records import column, example, pixels, write

N = {"n": Spec((), tf.int64)}


def record(folder, *episodes, **options):
    with data.EpisodeWriter(folder, **options) as writer:
        for steps in episodes:
            writer.start_episode("task")
            for step in steps:
                writer.add_step(step if isinstance(step, dict) else {"n": step})
            writer.end_episode()
    return folder


def numbers(path):
    return [episode["n"].tolist() for episode in data.read_episodes(path, N).as_numpy_iterator()]


@pytest.mark.both_engines
def test_steps_come_back_with_their_shapes_and_values(tmp_path):
    step = {
        "arm": {"pose": np.eye(4), "closed": True},
        "camera": pixels(),
        "depth": np.full((9, 8), 40_000, np.uint16),
        "time": 1.7e9 + 0.125,
        "note": "café",
    }
    with data.EpisodeWriter(tmp_path, image_format="png") as writer:
        writer.start_episode("öffnen")
        writer.add_step(step)
        step["camera"][:] = 0  # Camera drivers reuse their buffers.
        writer.add_step(step)
        writer.end_episode()
    (episode,) = data.read_episodes(tmp_path).as_numpy_iterator()
    np.testing.assert_array_equal(episode["camera"], [pixels(), step["camera"]])
    np.testing.assert_array_equal(episode["depth"], np.full((2, 9, 8, 1), 40_000))
    assert episode["arm/pose"].dtype == np.float32
    np.testing.assert_array_equal(episode["arm/pose"], [np.eye(4)] * 2)
    assert episode["arm/closed"].dtype == bool and episode["arm/closed"].all()
    assert episode["time"].tolist() == [1.7e9 + 0.125] * 2
    assert (episode["note"][0].decode(), episode["task"].decode()) == ("café", "öffnen")


def test_writers_append_discard_and_never_replace(tmp_path):
    record(tmp_path, [1, 2])
    with data.EpisodeWriter(tmp_path) as writer:
        writer.start_episode()
        writer.add_step({"n": 99})
        assert writer.end_episode(keep=False) is None
        record(tmp_path, [3])  # Another process, while this one is open.
        writer.start_episode()
        writer.add_step({"n": 4})
        assert writer.end_episode().endswith("episode-000002.tfrecord")
    assert numbers(tmp_path) == [[1, 2], [3], [4]]


def test_a_refused_step_loses_nothing(tmp_path):
    with data.EpisodeWriter(tmp_path) as writer:
        with pytest.raises(DataError, match="start_episode"):
            writer.add_step({"n": 0})
        writer.start_episode()
        writer.add_step({"n": 1})
        for step in ({"n": [1, 2]}, {"n": 0.5}, {"m": 1}, {"n": 1, "m": 1}):
            with pytest.raises(DataError, match="step 1 of the open episode"):
                writer.add_step(step)
        writer.add_step({"n": 2})
        writer.end_episode()
    assert numbers(tmp_path) == [[1, 2]]
    with pytest.raises(DataError, match="cannot join them"):
        data.EpisodeWriter(tmp_path, {"n": Spec(2, tf.int64)})


def test_an_error_keeps_the_open_episode_where_readers_skip_it(tmp_path, caplog):
    record(tmp_path, [1])
    with pytest.raises(RuntimeError), data.EpisodeWriter(tmp_path) as writer:
        writer.start_episode("task")
        writer.add_steps({"n": [2, 3]})
        raise RuntimeError("The camera failed")
    (aside,) = tmp_path.glob("unfinished-*")
    assert str(aside) in caplog.text and numbers(aside) == [[2, 3]]
    assert numbers(tmp_path) == numbers(tmp_path / "*") == [[1]]
    (file,) = aside.glob("*.tfrecord")
    file.rename(tmp_path / file.name)
    assert sorted(numbers(tmp_path)) == [[1], [2, 3]]


def test_a_newer_sidecar_is_refused(tmp_path):
    sidecar = record(tmp_path, [1]) / "t2r_dataset.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"format_version": 2}))
    with pytest.raises(DataError, match="Upgrade"):
        data.read_episodes(tmp_path)


KILLED_WHILE_WRITING = """
import os, signal, sys
from tensor2robot.data import EpisodeWriter, writers
writer = EpisodeWriter(sys.argv[1])
for n in range(3):
    if n == 2:
        writers.Shard.close = lambda shard: os.kill(os.getpid(), signal.SIGKILL)
    writer.start_episode("task")
    writer.add_step({"n": n, "padding": [0.5] * 100_000})
    writer.end_episode()
"""


@pytest.mark.slow
def test_a_killed_writer_loses_only_the_open_episode(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path], timeout=600)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*.partial"))
    record(tmp_path, [{"n": 7, "padding": np.zeros(100_000)}])
    assert numbers(tmp_path) == [[0], [1], [7]]


@pytest.mark.both_engines
def test_windows_match_the_robots_and_never_cross_episodes(test_data):
    window = EpisodeWindow(history=2, chunk=3)
    features = {
        "camera": Spec((2, 16, 16, 3), tf.uint8, data_format="jpeg"),
        "previous": Spec((2, 2), tf.float32, "action"),
        "history_mask": Spec(2, tf.float32),
    }
    labels = {"action": Spec((3, 2), tf.float32), "chunk_mask": Spec(3, tf.float32)}
    path = test_data / "episodes"
    dataset = data.read_dataset(path, features, labels, 100, episode_window=window)
    ((features, labels),) = dataset.as_numpy_iterator()
    episodes = list(data.read_episodes(path).as_numpy_iterator())
    inputs = [window.window_features({"camera": e.camera, "previous": e.action}) for e in episodes]
    outputs = [window.window_labels({"action": e.action}) for e in episodes]
    for found, expected in ((features, inputs), (labels, outputs)):
        assert set(found) == set(expected[0])
        for key in found:
            np.testing.assert_array_equal(found[key], np.concatenate([e[key] for e in expected]))
    assert labels["chunk_mask"][2:5].tolist() == [[1, 1, 0], [1, 0, 0], [1, 1, 1]]


def test_training_on_steps_shuffles_across_episodes_and_resumes(tmp_path):
    record(tmp_path, range(5), range(5, 12))
    specs = {"n": Spec(1, tf.int64), "task": Spec(1, tf.string)}
    model = types.SimpleNamespace(
        preprocessor=NoOpPreprocessor(lambda _: specs), episode_window=EpisodeWindow(history=1)
    )
    generator = data.DefaultRecordInputGenerator(tmp_path, batch_size=4)
    generator.set_specification_from_model(model, "train")
    dataset = generator.create_dataset("train").take(6)
    whole = column(dataset)
    assert sorted(whole[:12]) == [[n] for n in range(12)] != whole[:12]
    assert column(dataset, "task") == [[b"task"]] * 24
    assert column(generator.create_dataset("train", {"start_step": 4}).take(2)) == whole[16:]


def test_a_spec_without_the_windows_axis_is_refused(test_data):
    specs, window = {"joints": Spec(3, tf.float32)}, EpisodeWindow(history=2)
    with pytest.raises(SpecError, match="expected a first axis of 2"):
        data.read_dataset(test_data / "episodes", specs, episode_window=window)


def test_streams_of_unequal_length_are_named(tmp_path):
    even, uneven = {"n": [[1]], "m": [[1]]}, {"n": [[1], [2]], "m": [[1]]}
    path = write(tmp_path / "a", [example(even), example({"n": [[5]]}), example(uneven)])
    specs = {**N, "m": Spec((), tf.int64, is_optional=True)}
    episodes = data.read_episodes(path, specs).as_numpy_iterator()
    assert [next(episodes)["m"].tolist() for _ in range(2)] == [[1], [0]]
    with pytest.raises(DataError, match=r"(?s)record 2 .*'n' has 2, 'm' has 1"):
        next(episodes)


def test_examples_are_not_episodes(test_data):
    assert is_episodic(test_data / "episodes") and not is_episodic(test_data / "reach.tfrecord")
    with pytest.raises(DataError, match="expected episodes"):
        data.read_episodes(test_data / "reach.tfrecord")


@pytest.fixture(scope="module")
def rlds(tmp_path_factory):
    def tensor(dtype, *sizes, encoding="none"):
        shape = {"dimensions": [str(size) for size in sizes]}
        return {"tensor": {"shape": shape, "dtype": dtype, "encoding": encoding}}

    def episode(*numbers):
        steps = {
            "steps/n": list(numbers),
            "steps/arm/q": [float(n + half) for n in numbers for half in (0, 0.5)],
            "steps/force": [zlib.compress(np.float64([n, -n]).tobytes()) for n in numbers],
            "steps/language_instruction": [f"Drück {n}".encode() for n in numbers],
        }
        return example(**steps, id=[numbers[0]])

    steps = {
        "n": tensor("int32"),
        "arm": {"featuresDict": {"features": {"q": tensor("float32", 2)}}},
        "force": tensor("float64", 2, encoding="zlib"),
        "language_instruction": {"text": {}, "description": "Übung"},
        "points": tensor("float32", -1, 3),
    }
    features = {
        "steps": {"sequence": {"feature": {"featuresDict": {"features": steps}}}},
        "id": tensor("int64"),
    }
    root = tmp_path_factory.mktemp("open x")
    folder = root / "1.10.0"
    folder.mkdir()
    (root / "1.9.0").mkdir()
    text = json.dumps({"featuresDict": {"features": features}}, indent=1, ensure_ascii=False)
    (folder / "features.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    write(folder / "my-set-train.tfrecord-00000-of-00002", [episode(1, 2), episode(3, 4, 5)])
    write(folder / "my-set-train.tfrecord-00001-of-00002", [episode(6)])
    write(folder / "my-set-test.tfrecord-00000-of-00002", [episode(7, 8)])
    return root


def test_rlds_has_splits_shards_and_episodes_of_any_length(rlds):
    episodes = list(data.read_episodes(rlds).as_numpy_iterator())
    assert [episode["n"].tolist() for episode in episodes] == [[1, 2], [3, 4, 5], [6]]
    assert episodes[0]["arm/q"].tolist() == [[1, 1.5], [2, 2.5]]
    assert (episodes[1]["id"].tolist(), episodes[1]["task"].decode()) == ([3, 3, 3], "Drück 3")
    with pytest.raises(DataError, match="has 1 of its 2 shards"):
        numbers(f"{rlds}:test")
    assert numbers(f"{rlds}/1.10.0/my-set-test*") == [[7, 8]]
    with pytest.raises(DataError, match="no split 'val'"):
        data.read_episodes(f"{rlds}:val")


@pytest.mark.both_engines
def test_rlds_reads_by_step_or_as_padded_sequences(rlds):
    steps = data.read_dataset(rlds, {"force": Spec(2, tf.float32), "task": Spec((), tf.string)})
    assert column(steps, "force") == [[n, -n] for n in range(1, 7)]
    assert column(steps, "task")[0].decode() == "Drück 1"
    (batch,) = data.read_dataset(rlds, {"force": Spec(2, tf.float32, is_sequence=True)})
    assert batch.force.numpy()[..., 0].tolist() == [[1, 2, 0], [3, 4, 5], [6, 0, 0]]
    assert batch.force_length.numpy().tolist() == [2, 3, 1]


def test_rlds_steps_are_never_cut_at_another_size(rlds):
    with pytest.raises(DataError, match=r"expected float32\[1\] at each step, found float32\[2\]"):
        data.read_dataset(rlds, {"arm/q": Spec(1, tf.float32)})
    with pytest.raises(DataError, match="missing; the record has 'arm/q'"):
        data.read_dataset(rlds, {"q": Spec(2, tf.float32)})


def test_episodes_of_two_formats_mix(rlds, tmp_path):
    generator = data.WeightedRecordInputGenerator([rlds, record(tmp_path, [20])], batch_size=64)
    generator.set_feature_specifications(N)
    assert set(column(generator.create_dataset("train").take(1))) == {1, 2, 3, 4, 5, 6, 20}
