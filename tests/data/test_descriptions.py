"""Data carries its meaning, and folders that disagree are reordered or refused."""

import numpy as np
import pytest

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
