"""Folders as people leave them: with hidden files, repeats, gaps and any names."""

import json
import shutil

import pytest

from tensor2robot import data
from tensor2robot.data.arrays import load_samples
from tensor2robot.data.inspection import inspect_dataset
from tensor2robot.data.record_input_generators import hold_out_training_records
from tensor2robot.errors import DataError
from tensor2robot.meta_learning.tasks import TaskDataset, TaskInputGenerator, TaskSplit
from tensor2robot.specs import ExtendedTensorSpec
from tensor2robot.specs.array_spec import ArraySpec
from tests.data.recording import record
from tests.data.records import column, example, numbered, write
from tests.meta_learning.tasks import scenes

N = {"n": ArraySpec((), int)}


def numbers(path):
    return [sample.steps["n"].item() for sample in load_samples(path, N)]


def test_hidden_and_unfinished_files_change_nothing(tmp_path, caplog):
    (day := tmp_path / "day").mkdir()
    (tmp_path / "__MACOSX").mkdir()
    numbered(day / "a.tfrecord", [1])
    for name in ("._a.tfrecord", "a.tfrecord~", "a.tfrecord.bak", "b.tfrecord.crdownload"):
        numbered(day / name, [9])
    for path in (day / "Thumbs.db", day / ".DS_Store", tmp_path / "__MACOSX" / "a.tfrecord"):
        path.write_bytes(b"\0\5\26\7")
    assert numbers(day) == numbers(tmp_path / "*") == numbers(day / "*.tfrecord") == [1]
    assert not caplog.text


def test_missing_shards_are_refused_and_no_file_is_read_twice(tmp_path, caplog):
    first = numbered(tmp_path / "a-00000-of-00003.tfrecord", [1])
    numbered(tmp_path / "a-00002-of-00003.tfrecord", [])
    with pytest.raises(DataError, match="has 2 of its 3 shards"):
        numbers(tmp_path)
    assert numbers([tmp_path / "a-*", first]) == [1] and "found nothing in" in caplog.text
    numbered(tmp_path / "a-00001-of-00003.tfrecord", [2])
    numbered(tmp_path / "a-00000-of-00001.tfrecord", [1, 2])
    with pytest.raises(DataError, match="expected one set of shards"):
        numbers(tmp_path)


def test_a_variable_length_key_must_be_in_some_record(tmp_path):
    path = write(tmp_path / "a", [example(n=[0])] * 2500 + [example(n=[0], tags=[7])])
    padded = ArraySpec((2,), int, varlen_default_value=-1)
    assert list(load_samples(path, {"tags": padded}))[-1].steps["tags"].tolist() == [7, -1]
    for read in (load_samples, data.read_dataset):
        with pytest.raises(DataError, match="some record to have the key 'tagz'"):
            read(path, {"tagz": padded})


def test_paths_may_have_brackets_commas_and_capitals(tmp_path):
    folders = [tmp_path / "run [1], left", tmp_path / "b,c"]
    for number, folder in enumerate(folders):
        folder.mkdir()
        numbered(folder / "A.TFRecord", [number])
    assert numbers(f"{folders[0]}/*.TFRecord") == [0]
    assert numbers([folders[0], f"{folders[1]}/*"]) == [0, 1]
    with pytest.raises(DataError, match=r"Did you mean 'A\.TFRecord'"):
        numbers(shutil.copytree(folders[0], tmp_path / "plain") / "a.tfrecord")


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
    splits["splits"]["train"] = ["episode-000000.tfrecord"]
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | splits))
    with pytest.raises(DataError, match="mixes the splits"):
        data.load_episodes(tmp_path / "*.tfrecord")


def test_a_repeated_episode_cannot_land_on_both_sides_of_its_task(tmp_path, caplog):
    record(tmp_path, [{"n": 1}], [{"n": 2}], task="open it")
    assert TaskDataset(tmp_path).count("open it") == 2 and not caplog.text
    record(tmp_path, [{"n": 1}], task="open it")
    assert TaskDataset(tmp_path).count("open it") == 2 and "1 repeated" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("pull", 2.0, "has the same episode .*episode-000001"),
        ("Open it ", 4.0, "has the same name"),
    ],
)
def test_a_held_out_task_shares_nothing_with_a_training_task(tmp_path, name, value, words):
    record(tmp_path, [{"n": 1.0}], [{"n": 2.0}], task="open it")
    record(tmp_path, [{"n": 3.0}], [{"n": value}], task=name)
    generator = TaskInputGenerator(tmp_path, split=TaskSplit(test=[name]))
    specs = {"n": ExtendedTensorSpec((), "float32")}
    generator.set_specification_from_model(scenes.meta_model(specs, specs), "train")
    with pytest.raises(DataError, match=words):
        generator.create_dataset("train")
    assert [w["kind"] for w in inspect_dataset(tmp_path)["warnings"]] == ["duplicate"]


def test_records_that_training_has_too_are_not_scored(tmp_path, caplog):
    def generator(name, values, **options):
        result = data.DefaultRecordInputGenerator(numbered(tmp_path / name, values), **options)
        result.set_feature_specifications(N)
        return result

    def scored(evaluation):
        hold_out_training_records(train, evaluation)
        return column(evaluation.create_dataset("eval"))

    train = generator("train", [1, 2, 3])
    assert scored(generator("new", [4])) == [4] and not caplog.text
    assert scored(generator("train", [1, 2, 3])) == [1, 2, 3]
    assert scored(generator("mixed", [4, 3, 5])) == [4, 5]
    assert "1 of 3 records for evaluation" in caplog.text
    with pytest.raises(DataError, match="2 of 2 records for evaluation"):
        scored(generator("copy", [3, 1]))
    assert scored(generator("copy", [3, 1], allow_training_records=True)) == [3, 1]
