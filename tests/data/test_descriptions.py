"""Data carries its meaning, and folders that disagree are reordered or refused."""

import numpy as np
import pytest

import tensor2robot as t2r
from tensor2robot import data
from tensor2robot.data import EpisodeWriter, load_episodes, read_description
from tensor2robot.errors import ConfigError, DataError
from tensor2robot.specs.description import Description, Part

POSE = {"pan": 1.0, "elbow": 2.0, "grip": 3.0}


def record(folder, names=tuple(POSE), fps=30, episodes=1, **more):
    description = {"fps": fps, "columns": {"joints": names, "action": names}, **more}
    joints = np.array([POSE.get(name, 0) for name in names], np.float32)
    with EpisodeWriter(folder, description=description) as writer:
        for _ in range(episodes):
            writer.start_episode("reach")
            writer.add_steps({"joints": [joints] * 4, "action": [-joints] * 4})
            writer.end_episode()
    return folder


def test_folders_are_read_in_the_first_ones_order(tmp_path):
    parts = [
        Part(1, "binary"),
        Part(2, "angle", control="target", observation="joints", start=1),
    ]
    first = record(tmp_path / "a")
    second = record(tmp_path / "b", ("grip", "pan", "elbow"), parts={"action": parts})
    merged = read_description([first, second])
    assert merged.fps == 30 and merged.columns["joints"] == tuple(POSE)
    assert merged.parts["action"] == (
        Part(2, "angle", control="target", observation="joints", start=0),
        Part(1, "binary"),
    )
    for episode in load_episodes([first, second]):
        np.testing.assert_array_equal(episode.steps["action"], [[-1, -2, -3]] * 4)
    wanted = Description(columns={"joints": ["elbow", "grip", "pan"]})
    for episode in load_episodes([first, second], description=wanted):
        np.testing.assert_array_equal(episode.steps["joints"][0], [2, 3, 1])


def test_appending_reorders_or_refuses(tmp_path):
    record(record(tmp_path), ("grip", "pan", "elbow"))
    assert [e.steps["joints"][0].tolist() for e in load_episodes(tmp_path)] == [[1, 2, 3]] * 2
    with pytest.raises(DataError, match="30 steps a second, found 10"):
        record(tmp_path, fps=10)
    with pytest.raises(DataError, match="wrist"):
        record(tmp_path, ("pan", "elbow", "wrist"))


def test_folders_of_other_rates_are_refused(tmp_path):
    with pytest.raises(DataError, match="30 steps a second, found 10"):
        load_episodes([record(tmp_path / "a"), record(tmp_path / "b", fps=10)])


def test_a_description_must_fit_the_steps(tmp_path):
    with pytest.raises(DataError, match="cover 3 columns, as the steps have; found 2"):
        record(tmp_path, parts={"action": [{"size": 2}]})
    with pytest.raises(DataError, match="found 'wrist'"):
        record(tmp_path, cameras={"wrist": {"size": (8, 8)}})
    with pytest.raises(ConfigError, match="rate"):
        record(tmp_path, rate=30)


def model(description=None):
    result = t2r.GeneralRegressionModel({"joints": {"shape": [3]}}, {"action": {"shape": [3]}})
    result.description = description or Description()
    return result


@pytest.fixture
def folders(tmp_path):
    return [record(tmp_path / "a"), record(tmp_path / "b", ("grip", "pan", "elbow"))]


@pytest.mark.both_engines
@pytest.mark.parametrize("is_sequence", [False, True])
@pytest.mark.parametrize("kind", ["Default", "Weighted"])
def test_record_generators_reorder_each_folder(folders, kind, is_sequence):
    generator = getattr(data, f"{kind}RecordInputGenerator")(folders, batch_size=16)
    assert generator.describe().columns["joints"] == tuple(POSE)
    generator.set_feature_specifications(
        {"q": t2r.ExtendedTensorSpec(3, "float32", "joints", is_sequence=is_sequence)}
    )
    for mode in ("train", "eval"):
        features, _ = next(iter(generator.create_dataset(mode)))
        assert np.all(features["q"].numpy() == [1, 2, 3])


def test_a_models_description_decides_the_order(folders):
    generator = data.DefaultRecordInputGenerator(folders)
    generator.set_specification_from_model(
        model(description=Description(columns={"action": ["elbow", "grip", "pan"]})), "eval"
    )
    assert generator.describe().fps == 30
    ((features, labels),) = generator.create_dataset("eval").as_numpy_iterator()
    assert np.all(features["joints"] == [1, 2, 3]) and np.all(labels["action"] == [-2, -3, -1])
    generator.set_specification_from_model(model(description=Description(fps=10)), "eval")
    with pytest.raises(DataError, match="10 steps a second, found 30"):
        generator.describe()


@pytest.mark.parametrize("max_cache_bytes", [0, 2**20])
def test_tasks_are_drawn_in_one_order(folders, max_cache_bytes):
    meta = t2r.meta_learning
    generator = meta.TaskInputGenerator(folders, batch_size=2, max_cache_bytes=max_cache_bytes)
    generator.set_specification_from_model(meta.TaskModel(model(), meta.KernelLearner()), "train")
    assert generator.describe().fps == 30
    features, labels = next(generator.create_dataset("train").as_numpy_iterator())
    assert np.all(features["condition/features/joints"] == [1, 2, 3])
    assert np.all(labels["action"] == [-1, -2, -3])


def test_only_the_streams_that_are_read_must_agree(tmp_path):
    other = {"joints": list(POSE), "action": ["x", "y", "z"]}
    folders = [record(tmp_path / "a"), record(tmp_path / "b", columns=other)]
    assert len(list(load_episodes(folders, {"joints": {"shape": [3]}}))) == 2
    with pytest.raises(DataError, match="'action' to have the columns"):
        data.read_episodes(folders)
