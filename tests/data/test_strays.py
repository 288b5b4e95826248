"""Folders as people leave them: with litter, copies, gaps and any names."""

import json
import shutil

import pytest

from tensor2robot import data
from tensor2robot.data.arrays import load_samples
from tensor2robot.data.record_input_generators import warn_of_shared_records
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.tasks import TaskDataset
from tensor2robot.specs.array_spec import ArraySpec
from tests.data.recording import record
from tests.data.records import numbered

N = {"n": ArraySpec((), int)}


def numbers(path):
    return [sample.steps["n"].item() for sample in load_samples(path, N)]


def test_litter_changes_nothing(tmp_path, caplog):
    (day := tmp_path / "day").mkdir()
    (tmp_path / "__MACOSX").mkdir()
    numbered(day / "a.tfrecord", [1])
    for name in ("._a.tfrecord", "a.tfrecord~", "a.tfrecord.bak", "b.tfrecord.crdownload"):
        numbered(day / name, [9])
    for path in (day / "Thumbs.db", day / ".DS_Store", tmp_path / "__MACOSX" / "a.tfrecord"):
        path.write_bytes(b"\0\5\26\7")
    assert numbers(day) == numbers(tmp_path / "*") == numbers(day / "*.tfrecord") == [1]
    assert not caplog.text


@pytest.mark.parametrize("copy", ["a (1)", "a - Copy", "a copy 2", "a (copy)", "a 2", "Copy of a"])
def test_a_copy_is_passed_over_but_a_namesake_is_read(tmp_path, caplog, copy):
    shutil.copy(numbered(tmp_path / "a.tfrecord", [1]), tmp_path / f"{copy}.tfrecord")
    assert numbers(tmp_path) == [1] and f"{copy}.tfrecord" in caplog.text
    numbered(tmp_path / f"{copy}.tfrecord", [2])
    assert sorted(numbers(tmp_path)) == [1, 2]


def test_missing_empty_and_repeated_files_are_noticed(tmp_path, caplog):
    first = numbered(tmp_path / "a-00000-of-00003.tfrecord", [1])
    numbered(tmp_path / "a-00002-of-00003.tfrecord", [])
    assert numbers([tmp_path, first]) == [1, 1]
    for words in ("has 2 of its 3 shards", "found nothing in", "more than once"):
        assert words in caplog.text


def test_paths_may_have_brackets_commas_and_capitals(tmp_path):
    folders = [tmp_path / "run [1], left", tmp_path / "b,c"]
    for number, folder in enumerate(folders):
        folder.mkdir()
        numbered(folder / "A.TFRecord", [number])
    assert numbers(f"{folders[0]}/*.tfrecord") == [0]
    assert numbers(f"{folders[0]}, {folders[1]}/*") == [0, 1]
    with pytest.raises(DataError, match=r"Did you mean 'A\.TFRecord'"):
        numbers(folders[0] / "a.tfrecord")


def test_episodes_are_recorded_and_read_in_an_object_store(tmp_path):
    folder = f"memory://{tmp_path.name}/demos"
    record(folder, [{"n": 1}])
    record(folder, [{"n": 2}])
    assert [episode.steps["n"].item() for episode in data.load_episodes(folder)] == [1, 2]


def test_a_sidecar_may_list_splits(tmp_path):
    sidecar = record(tmp_path, [{"n": 1}], [{"n": 2}]) / "t2r_dataset.json"
    splits = {"splits": {"valid": ["episode-000001.tfrecord"]}}
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | splits))
    assert [episode.steps["n"].item() for episode in data.load_episodes(f"{tmp_path}:valid")] == [2]
    with pytest.raises(DataError, match=r"no split 'train'; it has \['valid'\]"):
        data.load_episodes(f"{tmp_path}:train")


def test_indexing_tasks_reports_copied_episodes_and_near_names(tmp_path, caplog):
    record(tmp_path, [{"n": 1}], [{"n": 2}], task="open it")
    assert TaskDataset(tmp_path).count("open it") == 2 and not caplog.text
    record(tmp_path, [{"n": 1}], task="open it")
    record(tmp_path, [{"n": 2}], task="Open it ")
    assert len(TaskDataset(tmp_path).names) == 2
    within, across, names = caplog.messages
    assert "both sides of a task" in within and "episode-000002" in within
    assert "both sides of a split" in across and "episode-000003" in across
    assert "['open it', 'Open it ']" in names


def test_evaluation_records_that_training_has_too_are_reported(tmp_path, caplog):
    def generator(name, values):
        result = data.DefaultRecordInputGenerator(numbered(tmp_path / name, values))
        result.set_feature_specifications(N)
        return result

    train = generator("train", [1, 2, 3])
    warn_of_shared_records(train, generator("new", [4]))
    assert not caplog.text
    warn_of_shared_records(train, generator("mixed", [4, 3]))
    assert "1 of 2 records for evaluation" in caplog.text
